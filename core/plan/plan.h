/* What the planner makes and the executor follows.
 *
 * A plan is a tree of segments with one algebra. A segment has conditions, which set symbols and
 * decide whether it fits this run, and stages. A plan holds no address: those belong to a run. */
#ifndef GX_CORE_PLAN_PLAN_H
#define GX_CORE_PLAN_PLAN_H

#include "backends/cpu_ref/cpu_ref.h"
#include "core/device/tensor_storage.h"
#include "ir/plugins.h"

typedef struct gx_plan_tree gx_plan_tree;
typedef struct gx_segment gx_segment;
typedef struct gx_stage gx_stage;
typedef struct gx_task gx_task;

/* A value that exists only during a run. */
typedef struct gx_runtime_value {
    gx_task *producer; /* NULL for an input */
    bool has_slot;     /* it is in the frame, and not only inside a device's stage */
    size_t slot;

    /* These serve only while its own segment is planned. */
    bool is_needed;
    bool outlives_segment;
    size_t last_step;
} gx_runtime_value;

/* What a plan knows about a value. Readers use the fact's contents if it has any, else `runtime`.
 */
typedef struct gx_value_info {
    gx_fact fact;
    const gx_value *value;
    gx_runtime_value *runtime;
    gx_task *deferred; /* computes this large constant; it has data once the host has needed it */
    gx_hash identity;  /* of a constant */
    bool is_stable;    /* it follows from the model's constants alone */
} gx_value_info;

/* A node that runs, or a constant one that is deferred. */
struct gx_task {
    const gx_node *node;
    const gx_ref_op *loop;
    size_t input_count;
    gx_value_info **inputs;  /* the node's, then its captures; NULL for one left out */
    gx_value_info **outputs; /* likewise */
    gx_fact *facts;          /* of the outputs, with the room that a lowering expects */

    const gx_segment *segment;
    size_t device;                        /* the number of devices stands for the host */
    const char *declines[GX_MAX_DEVICES]; /* the reason of each device that has declined it */
    gx_plugin_choice offered;             /* a plug-in that takes it runs it on the host */
    const gx_routine *routine;            /* with which its device runs it whole, or NULL */
    const void *tables;                   /* of the routine */
    size_t phase;                         /* the same for the tasks of a stage, rising with them */
    bool is_needed;

    gx_hash identity; /* of a constant one */
    size_t depth;     /* of a deferred one: how many are chained up to it */
    gx_task *early;   /* its copy among the segment's conditions */
    bool is_never_early;
};

/* A state that grows in place: `old`, an input, becomes the graph's output number `output`. */
typedef struct gx_growth {
    gx_device_context *device;
    const gx_value_info *old;
    size_t output;
    gx_dtype type;
    size_t axis;
    const gx_dim *old_length;
    const gx_dim *length;
    const gx_dim *row_size; /* elements in one step along the axis */
    const gx_dim *capacity;
    size_t symbol;  /* of the capacity, if this is the first state that has it */
    gx_prim *whole; /* the state at its capacity, once it has been appended to */
} gx_growth;

/* How one number is matched: a size of an axis, or an element that is read as a size. */
typedef struct gx_match {
    enum {
        GX_MATCH_CONSTANT,
        GX_MATCH_NEW_SYMBOL, /* sets it */
        GX_MATCH_SAME_SYMBOL
    } kind;
    int64_t constant; /* or the least value of a new symbol */
    size_t symbol;
} gx_match;

/* Smaller numbers are constants, but for the open sizes of a general plan's inputs, which may be 1.
 * So are greater elements, such as the end of an open slice. */
#define GX_LEAST_SYMBOL 2
#define GX_GREATEST_ELEMENT_SYMBOL INT32_MAX

typedef enum gx_condition_kind {
    GX_CONDITION_GUARDS,   /* `guards` hold */
    GX_CONDITION_DEFAULT,  /* the input in `slot` is not bound */
    GX_CONDITION_SHAPE,    /* the value in `slot` has `type`, and its shape fits `matches` */
    GX_CONDITION_ELEMENTS, /* its elements fit `matches` */
    GX_CONDITION_BYTES,    /* its bytes are those of `data` */
    GX_CONDITION_CAPACITY, /* sets the symbol of `growth` */
    GX_CONDITION_COMPUTE   /* runs `task` on the host, for later conditions to read */
} gx_condition_kind;

typedef struct gx_condition {
    gx_condition_kind kind;
    size_t slot;
    gx_dtype type;
    size_t count;
    const gx_guard *guards;
    const gx_match *matches;
    const gx_tensor *data;
    const gx_task *task;
    const gx_growth *growth;
} gx_condition;

/* A value that enters or leaves a device's stage. */
typedef struct gx_stage_io {
    const gx_buffer *buffer;
    const gx_value_info *info;
    const gx_growth *growth; /* of an input that the stage also appends to */
} gx_stage_io;

struct gx_stage {
    gx_segment *segment;
    gx_device_context *device; /* NULL for the host, whose stages have only `tasks` */
    GX_ARRAY(gx_task *) tasks;
    GX_ARRAY(gx_task *) deferred; /* constant tasks that it computes along the way */

    gx_schedule schedule;
    gx_program **programs;
    GX_ARRAY(gx_stage_io) ios;
    size_t input_count; /* the inputs come first among `ios` */
    bool *is_weight;    /* for each buffer: it is constant, and stays on the device */
    bool can_fault;

    struct gx_stage_binding *binding; /* for whoever runs it; the planner leaves it NULL */
};

/* What the walk has to do: a node, or else making `name`, an output of an If, stand for `value`. */
typedef struct gx_work_item {
    const gx_node *node;
    const gx_value *name;
    const gx_value *value;
} gx_work_item;

/* An output of the graph. Each has a slot to itself, so that state can take its storage away. */
typedef struct gx_result {
    const gx_value_info *info; /* NULL for one that is not wanted */
    const gx_growth *growth;   /* of one that is in its state's storage, and has no slot */
    size_t slot;
    bool is_copy;
} gx_result;

typedef struct gx_definition {
    size_t value_id;
    gx_value_info *info;
} gx_definition;

/* Programs that one call of a backend's `compile` has given. */
typedef struct gx_compiled {
    gx_device_context *device;
    size_t count;
    gx_program **programs;
} gx_compiled;

typedef enum gx_readiness {
    GX_UNBUILT,
    GX_BUILDING, /* in the background */
    GX_FAILED,   /* there */
    GX_BUILT
} gx_readiness;

struct gx_segment {
    gx_plan_tree *tree;
    gx_segment *parent;
    gx_segment *children; /* the most recently used first */
    gx_segment *sibling;

    bool is_general; /* its kernels are right for any size, and the best for none */
    _Atomic gx_readiness readiness;
    gx_compiled compiled[GX_MAX_DEVICES];

    GX_ARRAY(gx_condition) conditions;
    GX_ARRAY(gx_stage *) stages;
    gx_result *results; /* NULL unless it ends the graph */
    size_t frame_size;
    GX_ARRAY(size_t) symbols; /* its own and its ancestors' */
    size_t symbol_count;      /* above each of those */

    /* What a child starts from. */
    GX_ARRAY(gx_work_item) remaining; /* in running order */
    GX_ARRAY(gx_definition) definitions;
    GX_ARRAY(uint64_t) slot_bytes;
};

struct gx_plan_tree {
    gx_plan_tree *next; /* less recently used */
    gx_arena arena;
    gx_algebra *algebra;
    gx_segment *segment;
    gx_hash wiring;                 /* the hash of the gx_wiring that it was made for */
    GX_ARRAY(gx_compiled) compiled; /* all that it must release */
    size_t fork_count;              /* segments that have an older sibling */
};

/* Whether the value has to be read from its runtime value. */
static inline bool gx_value_is_computed(const gx_value_info *info) {
    return info && info->runtime && !info->fact.data && !info->fact.elements;
}

static inline bool gx_task_is_control(const gx_task *task) {
    return task->node->op->traits & GX_OP_CONTROL;
}

/* Whether the host runs it whatever the backends, which is then no fallback. */
static inline bool gx_task_belongs_on_host(const gx_task *task) {
    return task->node->op->traits & (GX_OP_CONTROL | GX_OP_HOST);
}

/* Whether a task reads more than the type and shape of its inputs. */
static inline bool gx_task_reads_contents(const gx_task *task) {
    return !(task->node->op->traits & GX_OP_SHAPE_ONLY);
}

/* The runtime value that a task reads for an input, or NULL. */
static inline gx_runtime_value *gx_task_runtime_input(const gx_task *task, size_t input) {
    const gx_value_info *info = task->inputs[input];
    return gx_task_reads_contents(task) && gx_value_is_computed(info) ? info->runtime : NULL;
}

/* The kernels that a stage launches in every run. */
static inline size_t gx_stage_launch_count(const gx_stage *stage) {
    return stage->schedule.kernel_count - stage->schedule.setup_count;
}

#endif
