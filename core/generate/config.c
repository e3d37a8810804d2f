#include "core/generate/config.h"

#include "base/os/files.h"

#include <string.h>

/* Each file is NULL where the folder has none. */
typedef struct reading {
    gx_arena *arena;
    const char *path;
    json_object *genai;
    json_object *generation;
    json_object *hub;
    gx_decoder_config *out;
} reading;

/* NULL where the folder has no such file. */
static const char *find_file(gx_arena *arena, const char *folder, const char *name) {
    const char *path = gx_arena_printf(arena, "%s/%s", folder, name);
    return gx_path_exists(path) ? path : NULL;
}

/* An absent file gives NULL. Hugging Face keeps models in onnx/, below their configuration. */
static gx_status read_json(gx_arena *arena, const char *folder, const char *name, json_object **out,
                           gx_error *error) {
    const char *path = find_file(arena, folder, name);
    const char *above = gx_folder_parent_if_named(arena, folder, "onnx");
    if (!path && above)
        path = find_file(arena, above, name);
    return path ? gx_json_read(path, out, error) : GX_OK;
}

/* NULL where genai_config.json names no file under that key. */
static gx_status find_named(gx_arena *arena, const char *folder, json_object *genai,
                            const char *key, const char **out, gx_error *error) {
    const char *named = gx_json_text(arena, gx_json_find(genai, key), NULL);
    if (named && gx_path_climbs_out(named))
        return gx_fail(error, GX_INVALID_MODEL,
                       "genai_config.json names '%.300s', which lies outside its folder", named);
    *out = named ? gx_arena_printf(arena, "%s/%s", folder, named) : NULL;
    return GX_OK;
}

static gx_status find_model(gx_arena *arena, const char *folder, json_object *genai,
                            const char **out, gx_error *error) {
    static const char *const usual[] = {"model.onnx", "decoder_model_merged.onnx",
                                        "onnx/model.onnx", "onnx/decoder_model_merged.onnx"};
    GX_TRY(find_named(arena, folder, genai, "decoder.filename", out, error));
    for (size_t index = 0; !*out && index < GX_COUNT(usual); index++)
        *out = find_file(arena, folder, usual[index]);
    if (!*out)
        return gx_fail(error, GX_INVALID_MODEL,
                       "'%s' has no model.onnx or genai_config.json; name the model's file",
                       folder);
    return GX_OK;
}

/* Hugging Face gives the files of one precision the same ending, such as _fp16.onnx. */
static const char *find_beside(gx_arena *arena, const char *model_path, const char *stem) {
    static const char merged[] = "decoder_model_merged";
    const char *folder = gx_path_folder(arena, model_path);
    const char *slash = strrchr(model_path, '/');
    const char *name = slash ? slash + 1 : model_path;
    const char *ending = strncmp(name, merged, strlen(merged)) == 0 ? name + strlen(merged) : NULL;
    const char *path =
        ending ? find_file(arena, folder, gx_arena_printf(arena, "%s%s", stem, ending)) : NULL;
    return path ? path : find_file(arena, folder, gx_arena_printf(arena, "%s.onnx", stem));
}

static gx_status find_companions(gx_arena *arena, const char *folder, json_object *genai,
                                 gx_decoder_config *out, gx_error *error) {
    GX_TRY(find_named(arena, folder, genai, "encoder.filename", &out->encoder_path, error));
    GX_TRY(find_named(arena, folder, genai, "embedding.filename", &out->embedder_path, error));
    if (!out->encoder_path)
        out->encoder_path = find_beside(arena, out->model_path, "encoder_model");
    if (!out->embedder_path)
        out->embedder_path = find_beside(arena, out->model_path, "embed_tokens");
    return GX_OK;
}

/* `keys` are those of genai_config.json that hold the names. */
static void read_pair(gx_arena *arena, json_object *inputs, json_object *outputs,
                      gx_cache_names keys, gx_name_pairs *out) {
    gx_cache_names names = {gx_json_text(arena, gx_json_find(inputs, keys.past), ""),
                            gx_json_text(arena, gx_json_find(outputs, keys.present), "")};
    if (strstr(names.past, "%d") && strstr(names.present, "%d"))
        GX_PUSH(arena, *out, names);
}

static void read_pairs(gx_arena *arena, json_object *genai, gx_decoder_config *out) {
    static const gx_cache_names caches[] = {{"past_key_names", "present_key_names"},
                                            {"past_value_names", "present_value_names"}};
    static const gx_cache_names states[] = {{"past_conv_names", "present_conv_names"},
                                            {"past_recurrent_names", "present_recurrent_names"}};
    static const gx_cache_names crosses[] = {
        {"cross_past_key_names", "cross_present_key_names"},
        {"cross_past_value_names", "cross_present_value_names"}};
    static const gx_cache_names usual_states[] = {{"past%d.conv", "present%d.conv"},
                                                  {"past%d.recurrent", "present%d.recurrent"},
                                                  {"past_conv%d", "present_conv%d"},
                                                  {"past_recurrent%d", "present_recurrent%d"},
                                                  {"past_ssm%d", "present_ssm%d"}};
    json_object *inputs = gx_json_find(genai, "decoder.inputs");
    json_object *outputs = gx_json_find(genai, "decoder.outputs");
    json_object *encoded = gx_json_find(genai, "encoder.outputs");
    for (size_t index = 0; index < GX_COUNT(caches); index++) {
        read_pair(arena, inputs, outputs, caches[index], &out->cache_names);
        read_pair(arena, inputs, outputs, states[index], &out->state_names);
        read_pair(arena, inputs, encoded, crosses[index], &out->cross_names);
    }
    GX_PUSH(arena, out->cache_names, ((gx_cache_names){"past_key_values%d", "present%d"}));
    GX_PUSH(arena, out->cache_names, ((gx_cache_names){"past%d", "present%d"}));
    for (size_t index = 0; index < GX_COUNT(usual_states); index++)
        GX_PUSH(arena, out->state_names, usual_states[index]);
}

static const char *name_at(gx_arena *arena, json_object *ports, const char *usual) {
    return gx_json_text(arena, gx_json_find(ports, usual), usual);
}

static void read_names(gx_arena *arena, json_object *genai, gx_decoder_config *out) {
    json_object *inputs = gx_json_find(genai, "decoder.inputs");
    out->tokens_name = name_at(arena, inputs, "input_ids");
    out->embeddings_name = name_at(arena, inputs, "inputs_embeds");
    out->mask_name = name_at(arena, inputs, "attention_mask");
    out->positions_name = name_at(arena, inputs, "position_ids");
    out->logits_name = name_at(arena, gx_json_find(genai, "decoder.outputs"), "logits");
    out->encoded_name = gx_json_text(
        arena, gx_json_find(genai, "encoder.outputs.encoder_hidden_states"), "last_hidden_state");
    read_pairs(arena, genai, out);
}

static int64_t number_at(json_object *object, const char *path, int64_t otherwise) {
    int64_t number = gx_json_count(gx_json_find(object, path));
    return number > 0 ? number : otherwise;
}

/* A model with several parts has its decoder's sizes in `text_config`. */
static void read_sizes(json_object *genai, json_object *hub, gx_decoder_config *out) {
    if (gx_json_find(hub, "text_config") && !gx_json_find(hub, "num_attention_heads"))
        hub = gx_json_find(hub, "text_config");
    int64_t heads = number_at(hub, "num_attention_heads", number_at(hub, "n_head", 0));
    int64_t width = number_at(hub, "hidden_size", number_at(hub, "n_embd", 0));
    int64_t positions = number_at(hub, "max_position_embeddings", number_at(hub, "n_positions", 0));
    int64_t head_size = number_at(hub, "head_dim", heads > 0 ? width / heads : 0);
    out->context =
        number_at(genai, "context_length", number_at(hub, "max_target_positions", positions));
    out->vocabulary = number_at(genai, "vocab_size", number_at(hub, "vocab_size", 0));
    out->source_positions = number_at(hub, "max_source_positions", 0);
    out->head_size = number_at(genai, "decoder.head_size", head_size);
    out->cache_heads = number_at(genai, "decoder.num_key_value_heads",
                                 number_at(hub, "num_key_value_heads", heads));
}

/* The builder joins the tables for providers that have no If, and tells those where. */
static int64_t read_long_rope_row(json_object *genai) {
    json_object *providers = gx_json_find(genai, "decoder.session_options.provider_options");
    json_object *first = gx_json_item(providers, 0);
    return number_at(first, "webgpu.multiRotaryCacheConcatOffset",
                     number_at(first, "NvTensorRtRtx.multi_rotary_cache_concat_offset", 0));
}

static void read_special_tokens(gx_arena *arena, json_object *object, gx_decoder_config *out) {
    int64_t start = gx_json_count(gx_json_find(object, "decoder_start_token_id"));
    if (out->start_token < 0 && start <= INT32_MAX)
        out->start_token = start;
    if (out->end_tokens.count == 0)
        (void)gx_json_tokens(arena, gx_json_find(object, "eos_token_id"), &out->end_tokens);
}

/* The settings in config.json are from before there were files for them. */
static void read_settings(const reading *work) {
    json_object *search = gx_json_find(work->genai, "search");
    const gx_settings_source sources[] = {
        {search, "genai_config.json"},
        {work->generation, "generation_config.json"},
        {search || work->generation ? NULL : work->hub, "config.json"}};
    gx_settings_read(work->arena, sources, GX_COUNT(sources), &work->out->settings);
}

static gx_status read_files(void *context, gx_error *error) {
    reading *work = context;
    gx_arena *arena = work->arena;
    gx_decoder_config *out = work->out;
    bool is_folder = *work->path && find_file(arena, work->path, ".");
    const char *folder = is_folder ? work->path : gx_path_folder(arena, work->path);
    GX_TRY(read_json(arena, folder, "genai_config.json", &work->genai, error));
    GX_TRY(read_json(arena, folder, "generation_config.json", &work->generation, error));
    GX_TRY(read_json(arena, folder, "config.json", &work->hub, error));
    json_object *genai = gx_json_find(work->genai, "model");
    *out = (gx_decoder_config){.model_path = work->path, .start_token = -1};
    if (is_folder)
        GX_TRY(find_model(arena, folder, genai, &out->model_path, error));
    GX_TRY(find_companions(arena, folder, genai, out, error));
    read_names(arena, genai, out);
    read_sizes(genai, work->hub, out);
    out->long_rope_row = read_long_rope_row(genai);
    read_special_tokens(arena, genai, out);
    read_special_tokens(arena, work->generation, out);
    read_special_tokens(arena, work->hub, out);
    read_settings(work);
    return GX_OK;
}

gx_status gx_decoder_config_read(gx_arena *arena, const char *path, gx_decoder_config *out,
                                 gx_error *error) {
    reading work = {arena, path, .out = out};
    gx_status status = gx_arena_guard(arena, read_files, &work, error);
    json_object_put(work.genai);
    json_object_put(work.generation);
    json_object_put(work.hub);
    return status;
}

/* ---- Names ---- */

size_t gx_find_port(const gx_port *ports, size_t count, const char *name) {
    size_t index = 0;
    while (index < count && strcmp(ports[index].name, name) != 0)
        index++;
    return index;
}

/* NULL unless `past` fits the pattern. */
static const char *present_name(gx_arena *arena, gx_cache_names names, const char *past) {
    size_t before = (size_t)(strstr(names.past, "%d") - names.past);
    size_t after = strlen(names.past) - before - 2;
    size_t length = strlen(past);
    if (length < before + after || strncmp(past, names.past, before) != 0 ||
        strcmp(past + length - after, names.past + before + 2) != 0)
        return NULL;
    const char *layer = strstr(names.present, "%d");
    return gx_arena_printf(arena, "%.*s%.*s%s", (int)(layer - names.present), names.present,
                           (int)(length - before - after), past + before, layer + 2);
}

size_t gx_find_present(gx_arena *arena, const gx_name_pairs *pairs, const char *past,
                       const gx_graph *graph) {
    size_t found = graph->output_count;
    for (size_t index = 0; found == graph->output_count && index < pairs->count; index++) {
        const char *name = present_name(arena, pairs->items[index], past);
        if (name)
            found = gx_find_port(graph->output_ports, graph->output_count, name);
    }
    return found;
}
