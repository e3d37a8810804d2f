/* Fusion's working graph. Each primitive becomes a *unit*, whose loads name other units. The
 * passes rewrite units into one another; each that is left gets a buffer and a kernel. */
#ifndef GX_IR_FUSION_UNITS_H
#define GX_IR_FUSION_UNITS_H

#include "ir/fusion/fusion.h"

typedef struct gx_unit gx_unit;
typedef GX_ARRAY(gx_unit *) gx_units;

/* A set of a unit's axes, one bit for each. */
typedef uint32_t gx_axis_set;

/* The expressions that a unit may have. */
typedef enum gx_part {
    GX_PART_LEFT,  /* of a matmul; the queries of attention */
    GX_PART_RIGHT, /* of a matmul; the keys of attention */
    GX_PART_VALUES,
    GX_PART_SCORE,
    GX_PART_DENSE_SCORE, /* these four make attention's gx_key_range, once scores are prepared */
    GX_PART_KEY_START,
    GX_PART_KEY_END,
    GX_PART_IS_DENSE,
    GX_PART_TOTALS,         /* of a matmul whose weights are in panels of bytes: see gx_matmul */
    GX_PART_CORRECTIONS,    /* of float32 weights: see gx_matmul */
    GX_PART_IS_NEEDED,      /* of a packed unit, whether the element at hand is: see padding.h */
    GX_PART_NEEDED_BATCHES, /* of a matmul */
    GX_PART_RULE_QUERY,     /* these six are those of a gx_prim_delta_rule */
    GX_PART_RULE_KEY,
    GX_PART_RULE_VALUE,
    GX_PART_RULE_DECAY,
    GX_PART_RULE_RATE,
    GX_PART_RULE_PAST,
    GX_PART_BODY,      /* of a product, its epilogue: the sum is argument 0 */
    GX_PART_CONDITION, /* of a scatter; the conflict of a greedy choice */
    GX_PART_TARGET,    /* a scatter's row-major position, a patch's start, or a choice's limit */
    GX_PART_UPDATE,    /* also what a scan's chunk starts from, and what a split sort stores */
    GX_PART_COUNT
} gx_part;

/* What only a matmul has. */
typedef struct gx_matmul_form {
    bool is_convolution;
    const gx_expr *columns_owned; /* among merged matmuls */
    bool has_pairs;               /* of columns, each with the other's sum as argument 1 */
    bool is_gated;                /* in pairs of columns, whose second sum is argument 1 */
    bool may_round_left;
    bool has_codes;      /* for both operands: see codes.c */
    int64_t bundle_size; /* see gx_bundle_size() */
    gx_panels panels;

    /* The terms that the model has, where the others have a weight of 0; NULL for all. */
    const gx_expr *real_terms;

    int64_t gemv_rows; /* the most that a GEMV has; 0 for any other matmul */
    size_t fold_count; /* in a GEMV's left operand */
    const gx_expr **folds;
} gx_matmul_form;

/* What only attention has. */
typedef struct gx_attention_form {
    gx_axis key;
    bool empty_rows_are_zero;
    const gx_expr *weight; /* see gx_attention */

    /* Of a decode step: the siblings that make each operand's new lines, or NULL; and more that
     * append to a paged cache's cold stores. */
    gx_unit *makers[GX_PART_VALUES + 1];
    gx_units cold_patches;

    /* On paged caches: their last column, and which sequence and head a batch reads. */
    const gx_dim *last_column;
    const gx_dim *cache_line;
} gx_attention_form;

/* The loops of a matmul or of attention. Its unit has the shape of the epilogue's result. */
typedef struct gx_product {
    size_t axis_count; /* once flattened there are three, in the order of gx_role */
    gx_axis axes[GX_MAX_PRIM_RANK];
    gx_role roles[GX_MAX_PRIM_RANK];
    size_t depth_count;
    gx_axis depth[GX_MAX_PRIM_RANK];
    const gx_unit *origin; /* the unit that had it before any epilogue */
    gx_dtype operand_type;
    const gx_dim *place[GX_MAX_PRIM_RANK]; /* the element of the unit that a sum becomes */

    gx_digits row_digits; /* once the rows are flattened, and the depth */
    gx_digits depth_digits;

    /* The one that does not apply is all zeros. */
    gx_matmul_form matmul;
    gx_attention_form attention;
} gx_product;

/* What a unit stands for in the model. Only reports and checks need it. */
typedef struct gx_provenance {
    gx_units absorbed;    /* the units whose work it has taken over */
    gx_unit *valued_view; /* a view of all of it that is a value of the graph */
} gx_provenance;

/* Units that share a kernel, which runs as the first. Of matmuls, only that one has operands. */
typedef struct gx_siblings {
    gx_unit *leader; /* NULL for the first */
    gx_unit *next;
} gx_siblings;

/* An append in place is two units: the patch, and the state as it is afterward. */
typedef struct gx_in_place {
    gx_unit *state; /* of both, and of itself: the input whose memory they use */
    gx_unit *patch; /* of the latter */
} gx_in_place;

/* Units that share the buffer of a concatenation: see concat.c. */
typedef struct gx_sharing {
    gx_unit *whole;             /* that it lies in; NULL if it has a buffer of its own */
    const gx_dim *const *start; /* the element of that which is its first */
    gx_units parts;             /* of a whole: all that lie in it */
    bool is_expected;           /* it is likely to share one, and so is not inlined */
    bool is_assembled;          /* its parts are written in place, so it has no kernel */
    gx_unit *output;            /* whose buffer it has, under another shape: see aliases.c */
} gx_sharing;

/* How a map hangs on a fold that is computed once for each row, as in a norm: see rows.c. */
typedef struct gx_reduction {
    bool needs_rows;     /* it is, or is made from, a fold that can share its kernel */
    gx_axis_set rows;    /* the axes that this fold depends on */
    bool has_folds;      /* of its own or inlined, all of them over `rows` */
    bool is_partial;     /* it holds partials, for rows that are adjacent: see partials.c */
    bool has_partials;   /* its folds are over partials, which are too few to fill a device */
    bool needs_partials; /* its one fold is too long, and has too few rows, for one kernel */
    bool reads_runs;     /* its folds are short, but read far more than a thread can at once */
} gx_reduction;

/* The elements of a map that are computed together, `step` apart along `axis`: see windows.c. */
typedef struct gx_tile {
    int64_t count; /* 0 where each is on its own */
    size_t axis;
    int64_t step;
    bool has_rows; /* its windows overlap along the next axis out too */
    bool is_window;
} gx_tile;

/* How a scan or a sort goes along its rows: see scans.c and sorts.c. */
typedef struct gx_order {
    size_t later_axes; /* of a scan: those after the one that it runs along */
    bool is_backward;
    bool are_adjacent; /* its rows are neighbours in memory */
    int64_t run;       /* the length of a scan's chunks, or of the runs that a sort merges; or 0 */
    gx_axis along;     /* a scan's chunks, or what a sort chooses among */

    /* Of a sort's sibling, whose body is in the sort's variables: the element that it stores. */
    const gx_dim *const *place;
} gx_order;

/* How a unit lies in memory: see layout.c. */
typedef struct gx_layout {
    bool is_chosen;
    size_t order[GX_MAX_PRIM_RANK]; /* its axes, outermost first */
    gx_axis_set dropped;            /* axes along which it does not change, and has no extent */
    gx_dtype stored;
    bool is_rounded; /* to tf32 */
} gx_layout;

/* What only one pass needs, that pass keeps to itself. */
struct gx_unit {
    gx_prim prim;            /* kind, type, shape and variables; first, so that loads lead here */
    const gx_prim *original; /* NULL for one that fusion has made */
    const gx_expr *parts[GX_PART_COUNT];
    gx_product *product;          /* of a matmul or of attention */
    const gx_expr *softmax_input; /* of a softmax, at the same element */
    bool is_output;
    bool is_transient; /* made anew in each run though it could be kept, to save memory */
    bool is_stored;    /* a view that is not to be inlined */

    /* The graph, as gx_fusion_sort() sets it. */
    size_t position;
    gx_units sources;
    gx_units consumers;
    bool is_constant; /* the same in every run and every plan */
    size_t mark;      /* for any walk, which takes a new one from the fusion */

    gx_provenance provenance;
    gx_siblings siblings;
    gx_in_place in_place;
    gx_sharing sharing;
    gx_reduction reduction;
    gx_tile tile;
    gx_order order;
    gx_layout layout;
};

typedef struct gx_fusion {
    gx_algebra *algebra;
    gx_arena *arena;
    const gx_fusion_policy *policy;
    gx_units units; /* after a sort: the live ones, each after its sources */
    gx_units outputs;
    size_t mark; /* the latest given to any unit */
    const int64_t *typical_symbols;
    bool has_code_products;
    double correction_bytes; /* so far */
    gx_table safe_folds;     /* by variable: inlined folds that need no branch round them */
} gx_fusion;

static inline gx_unit *gx_loaded_unit(const gx_expr *load) {
    return (gx_unit *)load->prim;
}

static inline bool gx_axis_set_has(gx_axis_set set, size_t axis) {
    return (set >> axis & 1U) != 0;
}

/* Whether it needs memory only if fusion finds that best. */
static inline bool gx_unit_is_optional(const gx_unit *unit) {
    return !unit->is_output && !unit->in_place.state && !unit->prim.is_repacked;
}

static inline bool gx_unit_is_attention(const gx_unit *unit) {
    return unit->parts[GX_PART_SCORE] != NULL;
}

static inline size_t gx_scan_axis(const gx_unit *scan) {
    return scan->prim.rank - 1 - scan->order.later_axes;
}

/* Such a unit is a recurrence, and argument 0 of its body is an output or the last state. */
static inline bool gx_unit_is_delta_rule(const gx_unit *unit) {
    return unit->prim.kind == GX_PRIM_RECURRENCE && unit->prim.delta_rule;
}

/* ---- units.c ---- */

/* Drops the units that no output needs, orders the others, and links them. */
void gx_fusion_sort(gx_fusion *fusion);

/* A map with no body yet. */
gx_unit *gx_unit_new(gx_fusion *fusion, gx_dtype type, size_t rank, const gx_dim *const *shape);

/* A map that holds `expr` at each point of `axes`. `*load` gets the load that equals `expr`. */
gx_unit *gx_unit_outline(gx_fusion *fusion, const gx_expr *expr, const gx_axis *axes, size_t count,
                         const gx_expr **load);

/* Writes the axes that `expr` uses to `out`, and returns their number. */
size_t gx_unit_axes_in(gx_fusion *fusion, const gx_unit *unit, const gx_expr *expr, gx_axis *out);

const gx_expr *gx_unit_load(gx_fusion *fusion, gx_unit *unit, const gx_dim *const *coordinates);

/* `expr`, which is in the variables of the loaded unit, at the element that `load` names. */
const gx_expr *gx_expr_at_load(gx_fusion *fusion, const gx_expr *expr, const gx_expr *load);
const gx_expr *gx_load_expand(gx_fusion *fusion, const gx_expr *load);
const gx_expr *gx_expr_replace(gx_fusion *fusion, const gx_expr *expr, const gx_expr *from,
                               const gx_expr *to);

/* Rewrites every part, and a product's place. */
void gx_unit_rewrite(gx_fusion *fusion, gx_unit *unit, const gx_rewrite *rewrite);

/* These keep track of the nodes that a unit stands for. */
void gx_unit_absorb(gx_fusion *fusion, gx_unit *unit, gx_unit *absorbed);
void gx_unit_credit(gx_unit *helper, const gx_unit *served);

/* The axes with more than one element, and those that an expression or an index uses. */
gx_axis_set gx_unit_all_axes(const gx_unit *unit);
gx_axis_set gx_unit_axes_of_expr(gx_fusion *fusion, const gx_unit *unit, const gx_expr *expr);
gx_axis_set gx_unit_axes_of_dim(gx_fusion *fusion, const gx_unit *unit, const gx_dim *dim);
const gx_dim *gx_unit_extent(gx_fusion *fusion, const gx_unit *unit, gx_axis_set axes);
bool gx_unit_is_empty(const gx_unit *unit);

/* Sizes for choosing between forms that are all right. Every symbol is taken at one typical value,
 * so that the kernels do not depend on which sizes happened to come first. */
double gx_typical_size(const gx_fusion *fusion, const gx_dim *size);
double gx_typical_count(const gx_fusion *fusion, const gx_unit *unit, gx_axis_set axes);
double gx_typical_elements(const gx_fusion *fusion, const gx_unit *unit);

/* Records a guard only where the answer is yes. */
bool gx_sizes_match(gx_fusion *fusion, const gx_dim *left, const gx_dim *right);

gx_digits gx_axes_digits(gx_fusion *fusion, const gx_axis *axes, size_t count);

/* One axis for several, which count row-major. `coordinates` gets each in terms of it. */
gx_axis gx_axes_flatten(gx_fusion *fusion, const gx_axis *axes, size_t count,
                        const gx_dim **coordinates);

/* ---- survey.c ---- */

typedef struct gx_use {
    const gx_expr *load;
    gx_part part;
    double repeats;      /* how often the kernel typically computes it */
    bool is_guarded;     /* a branch keeps it from some points */
    const gx_dim *along; /* the variable of the innermost fold that it moves with, if any */
} gx_use;

typedef struct gx_survey {
    GX_ARRAY(gx_use) uses; /* each load of each part once */

    /* Of a map: those that can be computed before all else, since no branch guards them and they
     * use only the map's variables. Inner ones come first. */
    GX_ARRAY(const gx_expr *) folds;
    bool has_loops; /* any other fold */
    bool has_faults;
    bool has_symbols;
    bool has_data; /* in an index */
    size_t size;   /* operations and terms */
    size_t depth;  /* the greatest of any atom */
    double cost;   /* arithmetic, in additions; that on indices is free */
} gx_survey;

gx_survey gx_survey_unit(gx_fusion *fusion, const gx_unit *unit);
gx_survey gx_survey_expr(gx_fusion *fusion, const gx_expr *expr);

/* The distinct units that are loaded. */
size_t gx_survey_source_count(gx_fusion *fusion, const gx_survey *survey);

/* Whether it loads only constant units, and has no symbols or faults. */
bool gx_survey_is_constant(const gx_survey *survey);

/* Whether it loads only units of one element, and has no faults. */
bool gx_expr_is_single(gx_fusion *fusion, const gx_expr *expr);

#endif
