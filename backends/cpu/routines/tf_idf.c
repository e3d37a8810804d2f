/* TfIdfVectorizer. Each token is looked up once, and n-grams are paths in a trie of tokens. */
#include "backends/cpu/routines/dictionary.h"
#include "backends/cpu/routines/routines.h"

#include <string.h>

enum {
    LOOKUP_COST = 16
};

/* A token's number, which is below the pool's size, is also its node as the start of an n-gram. */
typedef struct vocabulary {
    gx_cpu_dictionary tokens;
    gx_cpu_dictionary children; /* by node and token */
    int64_t pool_size;
    int64_t *columns; /* for each node, or -1 */
    float *weights;   /* for each column; NULL where the counts are the result */
    int64_t shortest;
    int64_t longest;
    int64_t most_skipped;
    bool counts_once;
} vocabulary;

static gx_cpu_key child_key(const vocabulary *words, int64_t node, int64_t token) {
    return (gx_cpu_key){NULL, (uint64_t)node * (uint64_t)words->pool_size + (uint64_t)token};
}

static int64_t token_at(const vocabulary *words, gx_dtype type, const void *data, int64_t index) {
    return gx_cpu_dictionary_find(&words->tokens, gx_cpu_key_at(&words->tokens, type, data, index));
}

/* A new node is named for the place in the pool where it was met. */
static int64_t add_gram(vocabulary *words, gx_list pool, int64_t start, int64_t length) {
    int64_t node = token_at(words, pool.type, pool.data, start);
    for (int64_t place = start + 1; place < start + length; place++) {
        gx_cpu_key key = child_key(words, node, token_at(words, pool.type, pool.data, place));
        node = gx_cpu_dictionary_find(&words->children, key);
        if (node < 0) {
            node = pool.count + place;
            gx_cpu_dictionary_put(&words->children, key, node);
        }
    }
    return node;
}

/* Weights are listed in the pool's order, not the output's. */
static float *read_weights(const gx_routine_setup *setup, gx_list columns) {
    const int64_t *places = columns.data;
    gx_list given = gx_node_list_of(setup->node, "weights", GX_F32);
    int64_t width = 0;
    for (int64_t i = 0; i < columns.count; i++)
        width = gx_max(width, places[i] + 1);
    float *weights = GX_NEW_ARRAY(setup->arena, float, (size_t)width);
    for (int64_t i = 0; i < columns.count; i++)
        weights[places[i]] = i < given.count ? ((const float *)given.data)[i] : 1;
    return weights;
}

static gx_status prepare_vocabulary(const gx_routine_setup *setup, const void **tables) {
    const gx_node *node = setup->node;
    gx_list pool =
        gx_node_list_of(node, "pool", setup->inputs[0]->type == GX_STRING ? GX_STRING : GX_I64);
    gx_list columns = gx_node_list_of(node, "ngram_indexes", GX_I64);
    int64_t lengths = gx_node_list_of(node, "ngram_counts", GX_I64).count;
    int64_t singles = gx_node_int_at(node, "ngram_counts", 1, pool.count);
    vocabulary *words = GX_NEW(setup->arena, vocabulary);
    *words = (vocabulary){
        gx_cpu_dictionary_of(setup->arena, pool),
        gx_cpu_dictionary_new(setup->arena, GX_I64, pool.count - singles),
        pool.count,
        GX_NEW_ARRAY(setup->arena, int64_t, 2 * (size_t)pool.count),
        gx_node_string_is(node, "mode", "TF", "TF") ? NULL : read_weights(setup, columns),
        gx_node_int(node, "min_gram_length", 1),
        gx_min(gx_node_int(node, "max_gram_length", 1), lengths),
        gx_node_int(node, "max_skip_count", 0),
        gx_node_string_is(node, "mode", "TF", "IDF")};
    for (int64_t i = 0; i < 2 * pool.count; i++)
        words->columns[i] = -1;
    const int64_t *column = columns.data;
    for (int64_t length = 1; length <= lengths; length++) {
        int64_t start = gx_node_int_at(node, "ngram_counts", (size_t)length - 1, 0);
        int64_t end = gx_node_int_at(node, "ngram_counts", (size_t)length, pool.count);
        for (; start < end; start += length)
            words->columns[add_gram(words, pool, start, length)] = *column++;
    }
    *tables = words;
    return GX_OK;
}

typedef struct counting {
    const vocabulary *words;
    const gx_watch *watch;
    const gx_tensor *text;
    int64_t length;
    float *out;
    int64_t width;
} counting;

/* One row's counts, and the columns where they are not 0. */
typedef struct tally {
    float *counts;
    int64_t *columns;
    int64_t column_count;
} tally;

/* Counts the n-grams that take every `stride`-th token. A single token counts only with 1. */
static void count_grams(const counting *work, const int64_t *tokens, int64_t stride, tally *row) {
    const vocabulary *words = work->words;
    int64_t shortest = gx_max(words->shortest, stride > 1 ? 2 : 1);
    for (int64_t start = 0; start < work->length; start++) {
        int64_t node = tokens[start];
        for (int64_t length = 1; node >= 0 && length <= words->longest; length++) {
            int64_t column = length >= shortest ? words->columns[node] : -1;
            if (column >= 0 && row->counts[column]++ == 0)
                row->columns[row->column_count++] = column;
            int64_t next = start + length * stride;
            if (length == words->longest || next >= work->length || tokens[next] < 0)
                break;
            node = gx_cpu_dictionary_find(&words->children, child_key(words, node, tokens[next]));
        }
    }
}

static void count_rows(void *context, gx_cpu_range rows, void *room) {
    const counting *work = context;
    const vocabulary *words = work->words;
    int64_t *tokens = room;
    for (int64_t index = rows.first; index < rows.end; index++) {
        tally row = {work->out + index * work->width, tokens + work->length};
        memset(row.counts, 0, (size_t)work->width * sizeof(float));
        for (int64_t i = 0; i < work->length; i++)
            tokens[i] =
                token_at(words, work->text->type, work->text->data, index * work->length + i);
        for (int64_t skipped = 0; skipped <= words->most_skipped && skipped < work->length;
             skipped++) {
            if (skipped > 0 && gx_watch_check(work->watch, NULL) != GX_OK)
                return;
            count_grams(work, tokens, skipped + 1, &row);
        }
        for (int64_t i = 0; i < row.column_count && words->weights; i++) {
            float *count = &row.counts[row.columns[i]];
            *count = words->weights[row.columns[i]] * (words->counts_once ? 1 : *count);
        }
    }
}

static gx_status run_tf_idf(const gx_routine_call *call) {
    const gx_tensor *text = call->inputs[0];
    counting work = {call->tables,
                     gx_cpu_watch_of(call),
                     text,
                     text->shape[text->rank - 1],
                     call->outputs->data,
                     call->outputs->shape[text->rank - 1]};
    int64_t cost = 2 * LOOKUP_COST * work.length + work.width / 8;
    size_t room =
        (size_t)(work.length + gx_min(work.width, work.words->pool_size)) * sizeof(int64_t);
    return gx_cpu_share(call, (gx_cpu_items){text->rank == 2 ? text->shape[0] : 1,
                                             gx_cpu_items_per_task(cost), room, count_rows, &work});
}

static const gx_cpu_routine routines[] = {{"TfIdfVectorizer", {prepare_vocabulary, run_tf_idf}}};

const gx_cpu_routine_family gx_cpu_tf_idf = {"", routines, GX_COUNT(routines)};
