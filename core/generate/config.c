#include "core/generate/config.h"

#include "base/os/files.h"
#include "core/generate/json.h"

#include <string.h>

typedef struct reading {
    gx_arena *arena;
    gx_mapping file;
    char *text;
} reading;

static gx_status copy_text(void *context, gx_error *error) {
    (void)error;
    reading *work = context;
    gx_mapping text = gx_skip_byte_order_mark(work->file);
    work->text = gx_arena_alloc(work->arena, text.size + 1, 1);
    if (text.size > 0)
        memcpy(work->text, text.bytes, text.size);
    return GX_OK;
}

/* NULL where the folder has no such file. */
static const char *find_file(gx_arena *arena, const char *folder, const char *name) {
    const char *path = gx_arena_printf(arena, "%s/%s", folder, name);
    return gx_path_exists(path) ? path : NULL;
}

/* An absent file gives NULL. Hugging Face keeps models in onnx/, below their configuration. */
static gx_status read_json(gx_arena *arena, const char *folder, const char *name, const char **out,
                           gx_error *error) {
    const char *path = find_file(arena, folder, name);
    const char *above = gx_folder_parent_if_named(arena, folder, "onnx");
    if (!path && above)
        path = find_file(arena, above, name);
    *out = NULL;
    if (!path)
        return GX_OK;
    reading work = {.arena = arena};
    GX_TRY(gx_file_map(path, &work.file, error));
    gx_status status = gx_arena_guard(arena, copy_text, &work, error);
    gx_file_unmap(&work.file);
    GX_TRY(status);
    if (!gx_json_is_whole(work.text))
        return gx_fail(error, GX_INVALID_MODEL,
                       "'%s' is truncated, or is not a JSON object in UTF-8", path);
    *out = work.text;
    return GX_OK;
}

static gx_status find_model(gx_arena *arena, const char *folder, const char *genai,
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

static void read_names(gx_arena *arena, const char *genai, gx_decoder_config *out) {
    const char *inputs = gx_json_find(genai, "decoder.inputs");
    const char *outputs = gx_json_find(genai, "decoder.outputs");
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

static int64_t number_at(const char *object, const char *path, int64_t otherwise) {
    int64_t number = gx_json_integer(gx_json_find(object, path), 0);
    return number > 0 ? number : otherwise;
}

static void read_sizes(const char *genai, const char *hub, gx_decoder_config *out) {
    int64_t heads = number_at(hub, "num_attention_heads", number_at(hub, "n_head", 0));
    int64_t width = number_at(hub, "hidden_size", number_at(hub, "n_embd", 0));
    int64_t positions = number_at(hub, "max_position_embeddings", number_at(hub, "n_positions", 0));
    int64_t head_size = number_at(hub, "head_dim", heads > 0 ? width / heads : 0);
    out->context = number_at(genai, "context_length", positions);
    out->head_size = number_at(genai, "decoder.head_size", head_size);
    out->cache_heads = number_at(genai, "decoder.num_key_value_heads",
                                 number_at(hub, "num_key_value_heads", heads));
}

static void read_end_tokens(gx_arena *arena, const char *object, gx_decoder_config *out) {
    const char *list = out->end_tokens.count == 0 ? gx_json_find(object, "eos_token_id") : NULL;
    for (const char *item = gx_json_first(list); gx_json_integer(item, -1) >= 0;
         item = gx_json_next(item))
        GX_PUSH(arena, out->end_tokens, gx_json_integer(item, -1));
}

gx_status gx_decoder_config_read(gx_arena *arena, const char *path, gx_decoder_config *out,
                                 gx_error *error) {
    bool is_folder = *path && find_file(arena, path, ".");
    const char *folder = is_folder ? path : gx_path_folder(arena, path);
    const char *genai = NULL;
    const char *generation = NULL;
    const char *hub = NULL;
    GX_TRY(read_json(arena, folder, "genai_config.json", &genai, error));
    GX_TRY(read_json(arena, folder, "generation_config.json", &generation, error));
    GX_TRY(read_json(arena, folder, "config.json", &hub, error));
    genai = gx_json_find(genai, "model");
    *out = (gx_decoder_config){.model_path = path};
    if (is_folder)
        GX_TRY(find_model(arena, folder, genai, &out->model_path, error));
    read_names(arena, genai, out);
    read_sizes(genai, hub, out);
    read_end_tokens(arena, genai, out);
    read_end_tokens(arena, generation, out);
    read_end_tokens(arena, hub, out);
    return GX_OK;
}
