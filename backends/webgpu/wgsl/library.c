/* Links a shader with the library files, so that only what it uses costs compile time. */
#include "backends/webgpu/wgsl/writer.h"

#include <string.h>

extern const char gx_source_launch_wgsl[];
extern const char gx_source_integers_wgsl[];
extern const char gx_source_floats_wgsl[];
extern const char gx_source_formats_wgsl[];
extern const char gx_source_maths_wgsl[];

typedef struct declaration {
    const char *text;
    size_t size;
    const char *name;
    size_t name_size; /* 0 once it is linked */
} declaration;

typedef GX_ARRAY(declaration) declaration_list;

static bool is_in_word(char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || letter == '_';
}

static size_t word_size(const char *text) {
    size_t size = 0;
    while (is_in_word(text[size]))
        size++;
    return size;
}

static const char *after(const char *text, char separator) {
    return strchr(text, separator) + 1;
}

/* The name follows any attributes and one keyword, with single spaces between them. */
static const char *find_name(const char *text) {
    while (*text == '@')
        text = after(text, ' ');
    return after(text, ' ');
}

/* A declaration has no blank line in it, and a comment before it is left out. */
static void list_declarations(gx_arena *arena, const char *file, declaration_list *list) {
    while (*file) {
        if (*file == '\n' || *file == '/') {
            file = after(file, '\n');
            continue;
        }
        const char *gap = strstr(file, "\n\n");
        size_t size = gap ? (size_t)(gap + 1 - file) : strlen(file);
        const char *name = find_name(file);
        GX_PUSH(arena, *list, ((declaration){file, size, name, word_size(name)}));
        file += size;
    }
}

static declaration *find_unlinked(const declaration_list *list, const char *word, size_t size) {
    for (declaration *item = list->items; item < list->items + list->count; item++)
        if (item->name_size == size && memcmp(item->name, word, size) == 0)
            return item;
    return NULL;
}

/* WGSL's declarations may come in any order, so one pass over the growing text finds them all. */
void gx_wgsl_link(gx_text *text) {
    const char *const files[] = {gx_source_launch_wgsl, gx_source_integers_wgsl,
                                 gx_source_floats_wgsl, gx_source_formats_wgsl,
                                 gx_source_maths_wgsl};
    declaration_list list = {0};
    for (size_t i = 0; i < GX_COUNT(files); i++)
        list_declarations(text->arena, files[i], &list);

    for (size_t position = 0; position < text->size;) {
        const char *word = text->bytes + position;
        size_t size = word_size(word);
        bool is_comment = word[0] == '/' && word[1] == '/';
        position += is_comment ? strcspn(word, "\n") : size + (size == 0);
        declaration *named = size > 0 ? find_unlinked(&list, word, size) : NULL;
        if (named) {
            named->name_size = 0;
            gx_text_printf(text, "\n%.*s", (int)named->size, named->text);
        }
    }
}
