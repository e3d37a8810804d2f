/* The passes of fusion, in the order in which they run. Each expects a sorted graph. */
#ifndef GX_IR_FUSION_PASSES_H
#define GX_IR_FUSION_PASSES_H

#include "ir/fusion/units.h"

/* The most operations and terms that a pass lets one kernel grow to. */
#define GX_KERNEL_SIZE_LIMIT 512

/* The same for the depth of an index, as the time to simplify one is exponential in that. */
#define GX_INDEX_DEPTH_LIMIT 12

void gx_fusion_import(gx_fusion *fusion, gx_prim *const *outputs, size_t count);
void gx_fusion_dissolve_views(gx_fusion *fusion);
void gx_fusion_find_attention(gx_fusion *fusion);
void gx_fusion_keep_bytes(gx_fusion *fusion);
void gx_fusion_multiply_codes(gx_fusion *fusion);
void gx_fusion_cut_to_demand(gx_fusion *fusion);
void gx_fusion_phase_upsamplings(gx_fusion *fusion);
void gx_fusion_bundle_groups(gx_fusion *fusion);
void gx_fusion_turn_in_epilogues(gx_fusion *fusion);
void gx_fusion_split_depths(gx_fusion *fusion);
void gx_fusion_separate_folds(gx_fusion *fusion);
void gx_fusion_grow_epilogues(gx_fusion *fusion);
void gx_fusion_split_axes(gx_fusion *fusion);
void gx_fusion_expect_concats(gx_fusion *fusion);
void gx_fusion_inline_maps(gx_fusion *fusion);
void gx_fusion_prepare_scores(gx_fusion *fusion);
void gx_fusion_skip_padding(gx_fusion *fusion);
void gx_fusion_requantise(gx_fusion *fusion);
void gx_fusion_widen_depths(gx_fusion *fusion);
void gx_fusion_merge_siblings(gx_fusion *fusion);
void gx_fusion_find_gemvs(gx_fusion *fusion);
void gx_fusion_turn_scans(gx_fusion *fusion);
void gx_fusion_choose_layouts(gx_fusion *fusion);
void gx_fusion_prepare_windows(gx_fusion *fusion);
void gx_fusion_share_work(gx_fusion *fusion);
void gx_fusion_arrange_folds(gx_fusion *fusion);
void gx_fusion_split_scans(gx_fusion *fusion);
void gx_fusion_prepare_operands(gx_fusion *fusion);
void gx_fusion_pack_recurrences(gx_fusion *fusion);
void gx_fusion_fuse_appends(gx_fusion *fusion);
void gx_fusion_assemble_concats(gx_fusion *fusion);
void gx_fusion_join_delta_rules(gx_fusion *fusion);
void gx_fusion_split_sorts(gx_fusion *fusion);
void gx_fusion_alias_outputs(gx_fusion *fusion);
void gx_fusion_chain_norms(gx_fusion *fusion);
void gx_fusion_merge_maps(gx_fusion *fusion);
void gx_fusion_emit(gx_fusion *fusion, gx_schedule *out);

/* ---- What one pass lends to another ---- */

/* Whether so few rows, each so long, would leave most of a device idle. It may record guards. */
bool gx_rows_starve_device(gx_fusion *fusion, const gx_dim *rows, const gx_dim *length);

/* Sets `needs_rows`, `rows` and `has_folds` of a map, from its own folds and from its sources. */
void gx_unit_find_rows(gx_fusion *fusion, gx_unit *unit);

/* The axes of `unit` that choose the row of what it loads. */
gx_axis_set gx_rows_of_load(gx_fusion *fusion, const gx_unit *unit, const gx_expr *load);

/* Whether the load's row exists even where a branch keeps the load from being computed. */
bool gx_row_always_exists(gx_fusion *fusion, const gx_use *use);

/* A size that divides the axis evenly, and by which `coordinate` divides its variable; or NULL. */
const gx_dim *gx_dim_seam(gx_algebra *algebra, const gx_dim *coordinate, gx_axis axis);

/* The type in which a product's kernel multiplies. */
gx_dtype gx_product_operand_type(const gx_fusion *fusion, const gx_product *product);
void gx_unit_store_as_operand(const gx_fusion *fusion, gx_unit *unit, const gx_product *product);

/* What a unit's right operand is. */
typedef enum gx_weights {
    GX_WEIGHTS_NONE,     /* not that of a matmul, or not constant */
    GX_WEIGHTS_PLAIN,    /* constant, and packed once in the operand type */
    GX_WEIGHTS_QUANTISED /* constant, and decoded as it is read */
} gx_weights;

gx_weights gx_product_weights(gx_fusion *fusion, const gx_unit *unit);

/* For flattened matmuls with quantised weights: whether one formula decodes both, and that formula
 * for `count` of them side by side or taking turns along `column`, over tables that set-up kernels
 * join. */
bool gx_tables_match(gx_fusion *fusion, const gx_unit *first, const gx_unit *second);
const gx_expr *gx_tables_join(gx_fusion *fusion, gx_unit *const *members, size_t count,
                              gx_axis column, bool takes_turns);

/* How many groups of a convolution are multiplied as one; 0 if it stays as it was lowered. */
int64_t gx_bundle_size(const gx_fusion *fusion, const gx_prim *prim);

/* Whether `at` is an element of `prim`. */
const gx_expr *gx_expr_is_inside(gx_algebra *algebra, const gx_prim *prim, const gx_dim *const *at);

/* Whether an operand that is a load, perhaps masked, is masked nowhere that `condition` holds. */
bool gx_operand_is_loaded_where(const gx_expr *operand, const gx_expr *condition);

/* The element of `prim` at `at`, or 0 where that is outside. */
const gx_expr *gx_expr_load_padded(gx_algebra *algebra, gx_prim *prim, const gx_dim *const *at);

/* Turns the strides of a convolution with few channels into channels, if that pays. */
bool gx_try_space_to_depth(gx_fusion *fusion, gx_unit *unit);

/* Gives a convolution by plain weights or bytes a padded copy to read, if it has few channels. */
void gx_write_out_borders(gx_fusion *fusion, gx_unit *unit);

/* Gives a pool or a depthwise convolution pictures that lie channels last, if the policy wants. */
void gx_keep_channels_last(gx_fusion *fusion, gx_unit *unit);

/* `expr` in terms of the model's own constants, rather than tables that were made of them. */
const gx_expr *gx_expr_through_tables(gx_fusion *fusion, const gx_expr *expr);

/* Replaces the right operand of a flattened matmul, where it can. */
void gx_pack_in_panels(gx_fusion *fusion, gx_unit *unit, gx_weights weights);

/* The same for weights that data chooses for each batch; or their codes' lines. */
bool gx_pack_chosen_weights(gx_fusion *fusion, gx_unit *unit);

/* Whether the weights are constant but for a choice that data makes for each batch, and the policy
 * `has_expert_matmuls`. The product must be flattened. */
bool gx_product_chooses_weights(gx_fusion *fusion, const gx_unit *unit);

/* The norm whose kernel this one would share, or NULL. */
gx_unit *gx_norm_before(gx_fusion *fusion, const gx_unit *unit);

/* Makes a unit the recurrence that its primitive says it is, if the policy has that kernel. */
void gx_import_delta_rule(gx_fusion *fusion, gx_unit *unit);

/* Gives the quantised weights of a flattened matmul codes that lie along the depth. */
void gx_pack_code_lines(gx_fusion *fusion, gx_unit *unit);

/* Gives a flattened matmul by plain weights its `corrections`, if they pay. */
void gx_prepare_corrections(gx_fusion *fusion, gx_unit *unit);

/* Whether a device would multiply by these weights with a GEMV, given few enough rows. */
bool gx_product_can_be_gemv(gx_fusion *fusion, const gx_unit *unit);

/* Sets `last_column` and `cache_line` of attention, if its keys and values are paged caches. */
void gx_attention_note_pages(gx_fusion *fusion, gx_unit *attention);

/* Finds the patches of paged keys and values, and makes them compute their rows themselves.
 * `makers` gets the exact one of each, and `cold` the others. */
bool gx_attention_take_patches(gx_fusion *fusion, const gx_unit *attention, gx_unit **makers,
                               gx_units *cold);

/* The distinct loads of `unit` in `host` and its siblings. */
size_t gx_count_loads(gx_fusion *fusion, const gx_unit *host, const gx_unit *unit);

/* A map as a kernel's loops. Without `has_folds`, all its axes count as rows. */
typedef struct gx_map_form {
    gx_survey survey;
    bool has_folds; /* that a group of threads shares */
    gx_axis_set rows;
    gx_axis_set columns;
    bool rows_are_adjacent;
} gx_map_form;

gx_map_form gx_map_form_of(gx_fusion *fusion, const gx_unit *unit);

/* Whether an operand that reads `load` is large enough, and is read often enough. */
bool gx_operand_is_worth_copying(gx_fusion *fusion, const gx_unit *unit, gx_part part,
                                 const gx_expr *load);

/* The elements that a kernel for products fetches at once. */
int64_t gx_vector_lanes(gx_dtype type);

/* A constant axis rounded up, and `expr` along it with zeros past the end of its own. */
gx_axis gx_axis_padded(gx_algebra *algebra, gx_axis axis, int64_t multiple);
const gx_expr *gx_expr_zero_extended(gx_algebra *algebra, const gx_expr *expr, gx_axis own,
                                     gx_axis longer);

/* The load that an operand is, perhaps under a mask; or NULL. */
const gx_expr *gx_operand_load(const gx_expr *operand);

/* What such an operand is where it is masked: 0, or the zero point of codes. */
const gx_expr *gx_operand_padding(gx_algebra *algebra, const gx_expr *operand);

/* The policy's `depth_step`, which is twice as many codes. */
int64_t gx_product_depth_step(const gx_fusion *fusion, const gx_product *product);

/* The order of axes, outermost first, in which `coordinates` move most slowly through memory
 * while `loops` run, the last of them fastest. */
void gx_order_for_loops(gx_fusion *fusion, const gx_dim *const *coordinates, size_t rank,
                        const gx_dim *const *loops, size_t loop_count, size_t *order);

/* The order that suits the product which has `load` in one of its operands. */
void gx_order_for_operand(gx_fusion *fusion, const gx_unit *unit, gx_part part, const gx_expr *load,
                          size_t *order);

/* The load of the largest unit that is not constant, or else of any; NULL if there is none. */
const gx_use *gx_main_use(gx_fusion *fusion, const gx_survey *survey);

/* Orders a map's axes as those of its main input lie. */
void gx_unit_follow_main_input(gx_fusion *fusion, gx_unit *unit);

/* The axis along which a unit's neighbours in memory lie. Its rank must not be 0. */
size_t gx_unit_innermost_axis(const gx_unit *unit);

/* Lays out the weights that a map's folds read at every point as the points lie. */
void gx_turn_weights(gx_fusion *fusion, gx_unit *unit, const gx_survey *survey);

/* The fold as a loop over runs of `count` terms, which must divide it. */
const gx_expr *gx_fold_write_out(gx_algebra *algebra, const gx_expr *fold, int64_t count);

/* Splits the folds of a map that run across memory, if that pays: see partials.c. */
typedef GX_ARRAY(struct gx_partial) gx_partials;
bool gx_split_folds_across(gx_fusion *fusion, gx_partials *made, gx_unit *unit);

/* Whether a large scan or sort reads far apart along `axis`, and neighbours along another. It may
 * record a guard. */
bool gx_unit_runs_across_memory(gx_fusion *fusion, const gx_unit *unit, size_t axis);
void gx_choose_scan_layout(gx_fusion *fusion, gx_unit *unit);

/* Where a scan is after so many steps, and whether one that is in chunks gets that far. */
const gx_dim *gx_scan_coordinate(gx_fusion *fusion, const gx_unit *scan, const gx_dim *step);
const gx_expr *gx_scan_has_step(gx_fusion *fusion, const gx_unit *scan, const gx_dim *step);

void gx_unit_strides(gx_fusion *fusion, const gx_unit *unit, const gx_dim **strides);
const gx_dim *gx_unit_offset(gx_fusion *fusion, const gx_unit *unit,
                             const gx_dim *const *coordinates);

/* The buffer of a unit whose layout is settled. The caller numbers it. */
gx_buffer *gx_unit_make_buffer(gx_fusion *fusion, const gx_unit *unit);

/* Fills in the nodes that a kernel stands for. */
void gx_kernel_list_nodes(gx_fusion *fusion, gx_unit *unit, gx_kernel *kernel);

/* Stands for what a set-up kernel writes; it depends on no address and no order of creation. */
gx_hash gx_kernel_identity(gx_algebra *algebra, const gx_kernel *kernel);

#endif
