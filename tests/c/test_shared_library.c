/* The shared library as a plug-in host or a language binding meets it. */
#include "base/os/files.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static const char library_path[] = GX_BINARY_DIR "/libgraphexec.so";

static void it_loads_at_run_time_and_reads_a_model(void **state) {
    (void)state;
    void *library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
    assert_non_null(library);
    gx_status (*load)(const char *, const gx_load_options *, gx_model **, gx_error *) = NULL;
    void (*release)(gx_model *) = NULL;
    *(void **)&load = dlsym(library, "gx_model_load");
    *(void **)&release = dlsym(library, "gx_model_free");
    gx_model *model = NULL;
    assert_int_equal(load(GX_SOURCE_DIR "/models/digits/digits.onnx", NULL, &model, NULL), GX_OK);
    release(model);
    assert_int_equal(dlclose(library), 0);
}

typedef struct section {
    const void *entries;
    size_t count;
    const char *names;
} section;

static section find_section(gx_mapping file, uint32_t type) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)file.bytes;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(file.bytes + header->e_shoff);
    for (const Elf64_Shdr *found = sections; found < sections + header->e_shnum; found++)
        if (found->sh_type == type)
            return (section){file.bytes + found->sh_offset, found->sh_size / found->sh_entsize,
                             (const char *)file.bytes + sections[found->sh_link].sh_offset};
    return (section){0};
}

static size_t occurrences(gx_mapping text, const char *word) {
    size_t count = 0;
    for (size_t at = 0; at + strlen(word) <= text.size; at++)
        count += memcmp(text.bytes + at, word, strlen(word)) == 0;
    return count;
}

static size_t occurrences_in_headers(const char *word) {
    glob_t paths;
    assert_int_equal(glob(GX_SOURCE_DIR "/include/*.h", 0, NULL, &paths), 0);
    size_t count = 0;
    for (size_t index = 0; index < paths.gl_pathc; index++) {
        gx_mapping header;
        assert_int_equal(gx_file_map(paths.gl_pathv[index], &header, NULL), GX_OK);
        count += occurrences(header, word);
        gx_file_unmap(&header);
    }
    globfree(&paths);
    return count;
}

static void it_exports_the_public_headers_and_nothing_else(void **state) {
    (void)state;
    gx_mapping file;
    assert_int_equal(gx_file_map(library_path, &file, NULL), GX_OK);
    section symbols = find_section(file, SHT_DYNSYM);
    size_t exported = 0;
    for (size_t index = 0; index < symbols.count; index++) {
        const Elf64_Sym *symbol = (const Elf64_Sym *)symbols.entries + index;
        const char *name = symbols.names + symbol->st_name;
        if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_BIND(symbol->st_info) == STB_LOCAL)
            continue;
        if (strncmp(name, "gx_", 3) != 0 || occurrences_in_headers(name) == 0)
            fail_msg("%s is exported", name);
        exported++;
    }
    assert_int_equal(exported, occurrences_in_headers("\nGX_API "));
    gx_file_unmap(&file);
}

/* jemalloc would take over the host's malloc, and a GPU's libraries may be absent. */
static void it_needs_neither_jemalloc_nor_cuda(void **state) {
    (void)state;
    gx_mapping file;
    assert_int_equal(gx_file_map(library_path, &file, NULL), GX_OK);
    section dynamic = find_section(file, SHT_DYNAMIC);
    assert_true(dynamic.count > 0);
    for (size_t index = 0; index < dynamic.count; index++) {
        const Elf64_Dyn *entry = (const Elf64_Dyn *)dynamic.entries + index;
        const char *name = entry->d_tag == DT_NEEDED ? dynamic.names + entry->d_un.d_val : "";
        if (strstr(name, "jemalloc") || strstr(name, "libcu") || strstr(name, "libnv"))
            fail_msg("it needs %s", name);
    }
    gx_file_unmap(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_loads_at_run_time_and_reads_a_model),
        cmocka_unit_test(it_exports_the_public_headers_and_nothing_else),
        cmocka_unit_test(it_needs_neither_jemalloc_nor_cuda),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
