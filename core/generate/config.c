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

static gx_status find_model(gx_arena *arena, const char *folder, json_object *genai,
                            const char **out, gx_error *error) {
    static const char *const usual[] = {"model.onnx", "decoder_model_merged.onnx",
                                        "onnx/model.onnx", "onnx/decoder_model_merged.onnx"};
    const char *named = gx_json_text(arena, gx_json_find(genai, "decoder.filename"), NULL);
    if (named && gx_path_climbs_out(named))
        return gx_fail(error, GX_INVALID_MODEL,
                       "genai_config.json names '%.300s', which lies outside its folder", named);
    *out = named ? gx_arena_printf(arena, "%s/%s", folder, named) : NULL;
    for (size_t index = 0; !*out && index < GX_COUNT(usual); index++)
        *out = find_file(arena, folder, usual[index]);
    if (!*out)
        return gx_fail(error, GX_INVALID_MODEL,
                       "'%s' has no model.onnx or genai_config.json; name the model's file",
                       folder);
    return GX_OK;
}

static void read_names(gx_arena *arena, json_object *genai, gx_decoder_config *out) {
    json_object *inputs = gx_json_find(genai, "decoder.inputs");
    json_object *outputs = gx_json_find(genai, "decoder.outputs");
    out->tokens_name = gx_json_text(arena, gx_json_find(inputs, "input_ids"), "input_ids");
    out->mask_name = gx_json_text(arena, gx_json_find(inputs, "attention_mask"), "attention_mask");
    out->positions_name = gx_json_text(arena, gx_json_find(inputs, "position_ids"), "position_ids");
    out->logits_name = gx_json_text(arena, gx_json_find(outputs, "logits"), "logits");
    static const gx_cache_names keys[] = {{"past_key_names", "present_key_names"},
                                          {"past_value_names", "present_value_names"}};
    for (size_t index = 0; index < GX_COUNT(keys); index++) {
        gx_cache_names names = {
            gx_json_text(arena, gx_json_find(inputs, keys[index].past), ""),
            gx_json_text(arena, gx_json_find(outputs, keys[index].present), "")};
        if (strstr(names.past, "%d") && strstr(names.present, "%d"))
            GX_PUSH(arena, out->cache_names, names);
    }
    GX_PUSH(arena, out->cache_names, ((gx_cache_names){"past_key_values%d", "present%d"}));
    GX_PUSH(arena, out->cache_names, ((gx_cache_names){"past%d", "present%d"}));
}

static int64_t number_at(json_object *object, const char *path, int64_t otherwise) {
    int64_t number = gx_json_count(gx_json_find(object, path));
    return number > 0 ? number : otherwise;
}

static void read_sizes(json_object *genai, json_object *hub, gx_decoder_config *out) {
    int64_t heads = number_at(hub, "num_attention_heads", number_at(hub, "n_head", 0));
    int64_t width = number_at(hub, "hidden_size", number_at(hub, "n_embd", 0));
    int64_t positions = number_at(hub, "max_position_embeddings", number_at(hub, "n_positions", 0));
    int64_t head_size = number_at(hub, "head_dim", heads > 0 ? width / heads : 0);
    out->context = number_at(genai, "context_length", positions);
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

static void read_end_tokens(gx_arena *arena, json_object *object, gx_decoder_config *out) {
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
    *out = (gx_decoder_config){.model_path = work->path};
    if (is_folder)
        GX_TRY(find_model(arena, folder, genai, &out->model_path, error));
    read_names(arena, genai, out);
    read_sizes(genai, work->hub, out);
    out->long_rope_row = read_long_rope_row(genai);
    read_end_tokens(arena, genai, out);
    read_end_tokens(arena, work->generation, out);
    read_end_tokens(arena, work->hub, out);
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
