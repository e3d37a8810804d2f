#include "base/os/library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

void *gx_library_open(const char *path) {
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

void *gx_library_open_for_good(const char *path) {
    return dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
}

const char *gx_library_error(void) {
    return dlerror();
}

void gx_library_close(void *library) {
    if (library)
        dlclose(library);
}

typedef struct library_search {
    const char *word;
    size_t to_pass; /* matches before the one that is wanted */
    char path[GX_PATH_SIZE];
} library_search;

static int find_loaded(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size;
    library_search *search = context;
    if (!strstr(object->dlpi_name, search->word) || search->to_pass-- > 0)
        return 0;
    (void)snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
    return 1;
}

/* One search for each, as opening a library during a search could deadlock. */
void gx_libraries_keep(const char *word) {
    for (size_t kept = 0;; kept++) {
        library_search search = {word, kept};
        if (!dl_iterate_phdr(find_loaded, &search))
            return;
        gx_library_close(dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE));
    }
}

const char *gx_library_import(void *library, const gx_import *imports, size_t count, void *table) {
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, imports[i].name);
        if (!function)
            return imports[i].name;
        memcpy((char *)table + imports[i].offset, (const void *)&function, sizeof function);
    }
    return NULL;
}

static bool find_folder(const struct link_map *object, char out[GX_PATH_SIZE]) {
    if (!gx_path_resolve(object->l_name[0] ? object->l_name : "/proc/self/exe", out))
        return false;
    *strrchr(out, '/') = '\0';
    return true;
}

bool gx_library_folder(void *library, char out[GX_PATH_SIZE]) {
    struct link_map *object = NULL;
    return dlinfo(library, RTLD_DI_LINKMAP, (void *)&object) == 0 && find_folder(object, out);
}

/* Of the file that holds this code. */
static bool find_own_folder(char out[GX_PATH_SIZE]) {
    static const char marker = 0;
    Dl_info found;
    struct link_map *object = NULL;
    return dladdr1(&marker, &found, (void **)&object, RTLD_DL_LINKMAP) && find_folder(object, out);
}

bool gx_find_in_wheels(const char *pattern, gx_take_file *take, void *context) {
    /* pip puts the library in a package's folder, and the program in the environment's bin. */
    static const char *const packages[] = {"..", "../lib/python3*/*-packages"};
    char own[GX_PATH_SIZE];
    if (getauxval(AT_SECURE) || !find_own_folder(own))
        return false;
    for (size_t place = 0; place < GX_COUNT(packages); place++) {
        char below[GX_PATH_SIZE];
        (void)snprintf(below, sizeof below, "%s/%s", packages[place], pattern);
        if (gx_find_files(own, below, take, context))
            return true;
    }
    return false;
}
