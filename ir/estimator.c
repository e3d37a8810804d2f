#include "ir/estimator.h"

gx_scoring gx_scoring_of(const gx_node *node) {
    static const char *const names[] = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"};
    gx_scoring scoring = {(gx_transform)gx_node_int(node, "post_transform", GX_TRANSFORM_NONE),
                          gx_node_list(node, "classlabels")};
    for (size_t i = 0; i < GX_COUNT(names); i++)
        if (gx_node_string_is(node, "post_transform", "", names[i]))
            scoring.transform = (gx_transform)i;
    scoring.output = scoring.labels.count > 0;
    return scoring;
}

gx_lines gx_lines_of(const gx_node *node) {
    gx_scoring scoring = gx_scoring_of(node);
    gx_list slopes = gx_node_list_of(node, "coefficients", GX_F32);
    gx_lines lines = {.count = scoring.labels.count,
                      .slopes = slopes.data,
                      .intercepts = gx_node_list_of(node, "intercepts", GX_F32)};
    if (lines.count == 0)
        lines.count = gx_node_int(node, "targets", 1);
    if (scoring.labels.count == 2 && lines.intercepts.count == 1) {
        lines.count = 1;
        lines.is_shared = true;
        lines.total = scoring.transform == GX_TRANSFORM_NONE;
    }
    gx_list rho = gx_node_list_of(node, "rho", GX_F32);
    if (rho.count > 0)
        lines.intercepts = (gx_list){GX_F32, 1, rho.data};
    lines.width = slopes.count / lines.count;
    return lines;
}
