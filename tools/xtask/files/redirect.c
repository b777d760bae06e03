/* Makes the dynamic loader take Twill wherever a program asks for an MPI library of an ABI that
 * Twill has, when it is named in LD_AUDIT. Launch scripts for other launchers do that. `twill run`
 * uses preload.c instead, since any audit module breaks Valgrind and initial-exec TLS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "served.h"

/* The loader holds its lock while it searches, so one buffer is enough. */
static char path[PATH_MAX];
static size_t folder_length;

unsigned la_version(unsigned version) {
    Dl_info self;
    if (!dladdr(path, &self) || strlen(self.dli_fname) + 32 > sizeof path) return 0;
    const char *slash = strrchr(strcpy(path, self.dli_fname), '/');
    if (!slash) return 0;
    folder_length = slash + 1 - path;
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned stage) {
    (void)cookie;
    if (stage != LA_SER_ORIG) return (char *)name;
    const char *slash = strrchr(name, '/'), *file = slash ? slash + 1 : name;
    for (size_t i = 0; i < sizeof served / sizeof *served; i++)
        if (!strcmp(file, served[i])) {
            strcpy(path + folder_length, file);
            return path;
        }
    if (!strcmp(file, "libmpi.so.40"))
        fputs("twill: this program is loading Open MPI, whose ABI Twill does not have; "
              "rebuild it with Twill's mpicc\n", stderr);
    return (char *)name;
}
