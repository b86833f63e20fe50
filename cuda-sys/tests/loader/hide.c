/* Preloaded into each test's process to hide any real CUDA: dlopen finds nothing outside SANDBOX. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The tests put nothing but folders of the sandbox on LD_LIBRARY_PATH. */
static int is_on_library_path(const char *name) {
    const char *list = getenv("LD_LIBRARY_PATH");
    while (list && *list) {
        char file[4096];
        int length = (int)strcspn(list, ":");
        snprintf(file, sizeof file, "%.*s/%s", length, list, name);
        if (access(file, F_OK) == 0) return 1;
        list += length + (list[length] == ':');
    }
    return 0;
}

void *dlopen(const char *name, int flags) {
    void *(*real)(const char *, int) = (void *(*)(const char *, int))dlsym(RTLD_NEXT, "dlopen");
    const char *sandbox = getenv("SANDBOX");
    if (!name || (flags & RTLD_NOLOAD)) return real(name, flags);
    int visible = strchr(name, '/') ? strncmp(name, sandbox, strlen(sandbox)) == 0
                                    : is_on_library_path(name);
    return real(visible ? name : "/hidden-by-the-sandbox", flags);
}
