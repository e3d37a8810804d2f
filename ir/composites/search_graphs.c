/* Feeding the graphs of a search, and taking their results. Each is inlined once. */
#include "ir/composites/search.h"

#include <string.h>

/* Inputs that are known by name. The first input is the tokens, and all others are caches. */
static const char *const named_inputs[] = {
    "position_ids",          "attention_mask",    "encoder_input_ids",    "encoder_attention_mask",
    "encoder_hidden_states", "decoder_input_ids", "past_sequence_length", "beam_width",
    "cache_indirection"};

static const char *known_name(const gx_port *port) {
    for (size_t index = 0; index < GX_COUNT(named_inputs); index++)
        if (strcmp(port->name, named_inputs[index]) == 0)
            return named_inputs[index];
    return NULL;
}

static const gx_graph *decoder_of(const gx_search *search) {
    return gx_node_graph(search->spelling->node, "decoder");
}

/* Such a decoder's caches have room for `max_length` tokens from the start. */
static bool has_whole_caches(const gx_search *search) {
    const gx_graph *decoder = decoder_of(search);
    for (size_t input = 0; input < decoder->input_count; input++)
        if (strcmp(decoder->input_ports[input].name, "past_sequence_length") == 0)
            return true;
    return false;
}

static const char *cache_name(const gx_search *search, size_t index) {
    return gx_arena_printf(search->spelling->scratch, "cache_%zu", index);
}

/* Output k gets the name result_k. */
static void inline_graph(const gx_search *search, const char *attribute, const char *first_input) {
    gx_spelling *spelling = search->spelling;
    const gx_graph *graph = gx_node_graph(spelling->node, attribute);
    for (size_t input = 0, caches = 0; input < graph->input_count; input++) {
        const gx_port *port = &graph->input_ports[input];
        const char *name = input == 0 ? first_input : known_name(port);
        name = name ? name : cache_name(search, caches++);
        if (!gx_spelling_has(spelling, name))
            gx_spell_refusal(spelling, GX_INVALID_MODEL,
                             "nothing feeds the input '%.300s' of its %s", port->name, attribute);
        if (port->type == GX_I32)
            name = gx_arena_printf(spelling->scratch, "Cast<to = %d>(%s)", GX_I32, name);
        gx_spell_into(spelling, graph->inputs[input], name);
    }
    for (size_t index = 0; index < graph->node_count; index++)
        GX_PUSH(spelling->writer.arena, spelling->writer.nodes, graph->nodes[index]);
    for (size_t output = 0; output < graph->output_count; output++)
        gx_writer_name(&spelling->writer, gx_arena_printf(spelling->scratch, "result_%zu", output),
                       graph->outputs[output]);
}

/* Makes a value of each sample one of each row. */
static void spread(const gx_search *search, const char *name) {
    if (search->has_beams && gx_spelling_has(search->spelling, name))
        gx_spell(search->spelling, "%s = Gather(%s, owners);", name, name);
}

static void run_decoder(const gx_search *search, const char *attribute) {
    gx_spelling *spelling = search->spelling;
    const gx_graph *graph = gx_node_graph(spelling->node, attribute);
    const gx_port *tokens = graph->input_ports;
    bool takes_all = search->model != GX_SEARCH_GPT && tokens->rank == 2 && tokens->shape[1] != 1;
    gx_spell(spelling, "length = Shape<start = 1>(sequences); beam_width = beams;"
                       "past_sequence_length = Sub(length, Shape<start = 1>(fresh));");
    if (search->model == GX_SEARCH_GPT)
        gx_spell(spelling, "position_ids = Slice(all_positions, past_sequence_length, length, [1]);"
                           "attention_mask = Slice(whole_mask, [0], length, [1]);");

    /* The caches are reordered with the beams, so each beam's tokens are in its own row. */
    gx_spell(spelling, "cache_indirection = Expand(Unsqueeze(Range(0, Squeeze(beams), 1), [1]),"
                       "                           Concat<axis = 0>(batch, beams, max_length));");
    inline_graph(search, attribute, takes_all ? "sequences" : "fresh");
    gx_spell(spelling, "logits = result_0;");
    for (size_t cache = 0; cache < search->cache_count; cache++)
        gx_spell(spelling, "cache_%zu = result_%zu;", cache, cache + 1);
}

void gx_search_decode(const gx_search *search) {
    for (size_t cache = 0; search->has_beams && cache < search->cache_count; cache++)
        gx_spell(search->spelling, "cache_%zu = Gather<axis = %d>(cache_%zu, parents);", cache,
                 search->model == GX_SEARCH_GPT, cache);
    run_decoder(search, "decoder");
}

/* GPT's caches are [2, batch, heads, tokens, channels], and only its ports tell those sizes. */
static void spell_empty_cache(const gx_search *search, size_t cache) {
    const gx_graph *decoder = decoder_of(search);
    const gx_port *port = &decoder->output_ports[cache + 1];
    if (port->rank != 5 || port->shape[2] < 0 || port->shape[4] < 0 ||
        !gx_dtype_is_float(port->type)) {
        gx_spell_refusal(search->spelling, GX_INVALID_MODEL,
                         "the decoder's output '%.300s' must declare 5 axes of floats, with the "
                         "number of heads and their size",
                         port->name);
        return;
    }
    gx_spell(search->spelling,
             "cache_%zu = Expand(Cast<to = %d>(0),"
             "    Concat<axis = 0>([2], batch, [%" PRId64 "], room, [%" PRId64 "]));",
             cache, port->type, port->shape[2], port->shape[4]);
}

static void spread_prompt(const gx_search *search) {
    static const char *const names[] = {"sequences",
                                        "all_positions",
                                        "whole_mask",
                                        "encoder_input_ids",
                                        "encoder_attention_mask",
                                        "encoder_hidden_states",
                                        "logits"};
    for (size_t index = 0; index < GX_COUNT(names); index++)
        spread(search, names[index]);
    gx_spell(search->spelling, "fresh = sequences; parents = owners;");
}

static void spell_prompt(const gx_search *search, const char *tokens) {
    gx_spell(search->spelling,
             "sequences = CastLike(%s, 0); prompt_length = Shape<start = 1>(sequences);", tokens);
    gx_spell_requirement(search->spelling, "sequences",
                         "And(Less(0, prompt_length), Less(prompt_length, max_length))",
                         "the prompt must have a token, and be shorter than max_length");
    gx_spell(search->spelling, "room = %s;", has_whole_caches(search) ? "max_length" : "[0]");
}

/* Padding takes no position, whatever the mask says. */
static void start_gpt(const gx_search *search) {
    gx_spelling *spelling = search->spelling;
    spell_prompt(search, "input_ids");
    gx_spell(spelling,
             "to_the_end = Concat<axis = 0>([0, 0, 0], Sub(max_length, prompt_length));"
             "is_token = Pad(CastLike(Not(Equal(sequences, @pad_token_id)), 0), to_the_end, 1);"
             "all_positions = Mul(is_token, CumSum<exclusive = 1>(is_token, 1));"
             "whole_mask = %s; fresh = sequences;",
             gx_spelling_has(spelling, "mask") ? "Pad(CastLike(mask, 0), to_the_end, 1)"
                                               : "is_token");
    for (size_t cache = 0; cache < search->cache_count; cache++)
        spell_empty_cache(search, cache);
    const gx_graph *first = gx_node_graph(spelling->node, "init_decoder");
    if (first && (first->input_count == 0 || first->output_count != search->cache_count + 1))
        gx_spell_refusal(spelling, GX_INVALID_MODEL, "'init_decoder' must be like 'decoder'");
    else if (first)
        run_decoder(search, "init_decoder");
}

/* An encoder gives the caches of cross-attention last. Before them it gives nothing, or else the
 * decoder's first logits, its own hidden states, and the caches of self-attention. */
static void take_encoder_results(const gx_search *search, const gx_graph *encoder) {
    gx_spelling *spelling = search->spelling;
    size_t count = search->cache_count;
    bool has_logits = encoder->output_count == 2 + 2 * count;
    if (!has_logits && encoder->output_count != count) {
        gx_spell_refusal(spelling, GX_INVALID_MODEL,
                         "its encoder has %zu outputs, but must have %zu or %zu",
                         encoder->output_count, count, 2 + 2 * count);
        return;
    }
    if (has_logits)
        gx_spell(spelling, "logits = result_0; encoder_hidden_states = result_1;");
    for (size_t cache = 0; cache < count; cache++) {
        gx_spell(spelling, "cross = result_%zu; cache_%zu = cross;",
                 encoder->output_count - count + cache, count + cache);
        spread(search, cache_name(search, count + cache));
        if (!has_logits)
            gx_spell(spelling,
                     "cache_%zu = Expand(CastLike(0, cross),"
                     "    Concat<axis = 0>(Shape<end = 2>(cross), room, Shape<start = 3>(cross)));",
                     cache);
        else
            gx_spell(spelling,
                     "cache_%zu = Pad(result_%zu,"
                     "    Concat<axis = 0>([0], Max(Sub(room, prompt_length), 0)), _, [2]);",
                     cache, 2 + cache);
    }
}

/* By default T5 masks only the padding before the first token. */
static void start_encoder(const gx_search *search) {
    gx_spelling *spelling = search->spelling;
    const gx_graph *encoder = gx_node_graph(spelling->node, "encoder");
    bool has_prompt = search->model == GX_SEARCH_WHISPER && gx_spelling_has(spelling, "prompt");
    if (!encoder ||
        (!has_prompt && gx_node_int(spelling->node, "decoder_start_token_id", -1) < 0)) {
        gx_spell_refusal(spelling, GX_INVALID_MODEL,
                         "'encoder' and 'decoder_start_token_id' must be given");
        return;
    }
    spell_prompt(search, has_prompt
                             ? "prompt"
                             : "Expand(@decoder_start_token_id, Concat<axis = 0>(batch, [1]))");
    gx_spell(spelling, "encoder_input_ids = input_ids; encoder_attention_mask = mask;"
                       "decoder_input_ids = sequences;");
    if (search->model == GX_SEARCH_T5 && !gx_spelling_has(spelling, "mask"))
        gx_spell(spelling,
                 "is_token = CastLike(Not(Equal(CastLike(input_ids, 0), @pad_token_id)), 0);"
                 "encoder_attention_mask = Min(CumSum(is_token, 1), 1);");
    inline_graph(search, "encoder", "input_ids");
    take_encoder_results(search, encoder);
}

bool gx_search_start(gx_search *search) {
    const gx_graph *decoder = decoder_of(search);
    if (decoder->input_count == 0 || decoder->output_count == 0) {
        gx_spell_refusal(search->spelling, GX_INVALID_MODEL,
                         "its decoder must take tokens and give logits");
        return false;
    }
    search->cache_count = decoder->output_count - 1;
    if (search->model == GX_SEARCH_GPT)
        start_gpt(search);
    else
        start_encoder(search);
    spread_prompt(search);
    return gx_spelling_has(search->spelling, "logits");
}
