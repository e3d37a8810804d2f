/* Device forms: how a GPU runs the operators that the host runs whole. The loader spells each out
 * beside its node, and the planner takes it in the node's place. */
#ifndef GX_IR_COMPOSITES_DEVICE_FORMS_H
#define GX_IR_COMPOSITES_DEVICE_FORMS_H

#include "ir/graph.h"

/* Whether a standard operator has one. */
bool gx_device_form_exists(const char *op_type);

/* Sets `device_form`, if the node's operator has one, and numbers its nodes and values. The node
 * has its own number. Both arenas are guarded. */
gx_status gx_device_form_attach(gx_node *node, gx_model *model, gx_arena *scratch, gx_error *error);

#endif
