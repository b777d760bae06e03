/* Loads Twill wherever a program requests an MPI library of an ABI that Twill has. `twill run`
 * names this library in LD_PRELOAD, so it is in every process of a script, and defines no MPI function.
 *
 * The loader looks for a soname among the loaded libraries before it follows an RPATH. So each
 * soname NAME has a stub, twill-NAME, which is empty, has that soname, and needs Twill's library.
 * Twill then comes after the program's own libraries, and a profiling library still wraps it.
 *
 * - A program that has started with another library is executed again, with the stubs preloaded.
 * - The first dlopen loads the stubs, outside the global scope.
 *
 * It is linked with Fortran's common blocks. Each Fortran library defines those too, and would
 * otherwise bind to another definition than Twill, which then mistook its MPI_IN_PLACE for data.
 *
 * LD_AUDIT could rename libraries instead. But with it the loader sizes static TLS before it has
 * seen the program's libraries, and loads a second libc, which Valgrind does not expect. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "served.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static const char *const open_mpi[] = {"libmpi.so.1", "libmpi.so.20", "libmpi.so.40"};

/* The constructor runs before a sanitizer has started, so it calls nothing that one intercepts. */

/* What follows `start` in `text`, or null. */
static const char *after(const char *text, const char *start) {
    while (*start)
        if (*text++ != *start++) return NULL;
    return text;
}

static size_t length(const char *text) {
    size_t count = 0;
    while (((const volatile char *)text)[count]) count++;
    return count;
}

/* Copies `text` to `end`, and returns the new end. */
static char *append(char *end, const char *text) {
    while ((*end = *text++)) end++;
    return end;
}

static const char *file_of(const char *path) {
    const char *file = path;
    for (; *path; path++)
        if (*path == '/') file = path + 1;
    return file;
}

static int is_file(const char *path, const char *file) {
    const char *rest = after(file_of(path), file);
    return rest && !*rest;
}

static char *variable(char **environment, const char *name_and_equals) {
    for (; *environment; environment++)
        if (after(*environment, name_and_equals)) return *environment + length(name_and_equals);
    return NULL;
}

static void *allocate(size_t size) {
    long flags = MAP_PRIVATE | MAP_ANONYMOUS;
    return (void *)syscall(SYS_mmap, 0L, size, (long)(PROT_READ | PROT_WRITE), flags, -1L, 0L);
}

static _Noreturn void refuse(const char *message) {
    syscall(SYS_write, 2L, message, length(message));
    for (;;) syscall(SYS_exit_group, 126L);
}

#define EACH_LOADED(it) for (const struct link_map *it = _r_debug.r_map; it; it = it->l_next)

static int needs(const struct link_map *object, const char *soname) {
    const char *strings = NULL;
    for (const ElfW(Dyn) *it = object->l_ld; it && it->d_tag != DT_NULL; it++)
        if (it->d_tag == DT_STRTAB) {
            /* Some loaders relocate it, and some do not. */
            ElfW(Addr) address = it->d_un.d_ptr;
            strings = (const char *)(address < object->l_addr ? address + object->l_addr : address);
        }
    for (const ElfW(Dyn) *it = object->l_ld; strings && it->d_tag != DT_NULL; it++)
        if (it->d_tag == DT_NEEDED && is_file(strings + it->d_un.d_val, soname)) return 1;
    return 0;
}

/* A buffer for a path beside this library. */
typedef char Path[PATH_MAX + 32];

/* Writes the path of the file `prefix` `name` beside this library. */
static char *beside(Path path, const char *prefix, const char *name) {
    *path = 0;
    EACH_LOADED(it)
        if (it->l_ld == _DYNAMIC && length(it->l_name) < PATH_MAX) {
            append(path, it->l_name);
            break;
        }
    append(append((char *)file_of(path), prefix), name);
    return path;
}

static int is_same_file(const char *one, const char *other) {
    struct statx a = {0}, b = {0};
    long here = AT_FDCWD, wanted = STATX_INO;
    /* Without statx, a name that differs only costs an exec. */
    if (syscall(SYS_statx, here, one, 0L, wanted, &a) || syscall(SYS_statx, here, other, 0L, wanted, &b))
        return after(one, other) && after(other, one);
    return a.stx_ino == b.stx_ino && a.stx_dev_major == b.stx_dev_major && a.stx_dev_minor == b.stx_dev_minor;
}

static int is_stub(const char *path) { return after(file_of(path), "twill-libmpi") != NULL; }

/* The arguments that the kernel was given, with those of Valgrind or of an explicit loader.
 * Valgrind fakes /proc/self/cmdline, but not this one. */
static char **kernels_arguments(void) {
    size_t capacity = 8 << 20, size = 0, count = 0;
    char *text = allocate(capacity);
    long file = syscall(SYS_openat, (long)AT_FDCWD, "/proc/thread-self/cmdline", (long)(O_RDONLY | O_CLOEXEC));
    if (file < 0 || text == MAP_FAILED) return NULL;
    for (long got; (got = syscall(SYS_read, file, text + size, capacity - 1 - size)) > 0;) size += got;
    char **arguments = allocate((size + 1) * sizeof *arguments);
    if (!size || arguments == MAP_FAILED) return NULL;
    for (size_t at = 0; at < size; at += length(text + at) + 1) arguments[count++] = text + at;
    return arguments;
}

/* Executes this program again, with the stubs of the sonames in the set `wanted` preloaded. */
static _Noreturn void restart(unsigned wanted, char **arguments, char **environment) {
    static const char failure[] = "twill: this program has loaded another MPI library, and cannot "
                                  "be restarted with Twill's; launch it without a wrapper\n";
    char *old = variable(environment, "LD_PRELOAD=");
    char *new = old ? allocate(length(old) + (COUNT(served) + 1) * sizeof(Path)) : MAP_FAILED;
    if (new == MAP_FAILED) refuse(failure);
    char *end = append(append(new, "LD_PRELOAD="), old);
    Path path;
    for (size_t i = 0; i < COUNT(served); i++) {
        if (!(wanted >> i & 1)) continue;
        const char *stub = beside(path, "twill-", served[i]);
        /* The loader would skip a missing one, and this would never end. */
        if (syscall(SYS_faccessat, (long)AT_FDCWD, stub, (long)R_OK)) refuse(failure);
        /* A space ends a name there, and the folder is on the library path. */
        for (const char *it = path; *it; it++)
            if (*it == ' ') stub = file_of(path);
        end = append(append(end, ":"), stub);
    }
    for (char **entry = environment; *entry; entry++)
        if (after(*entry, "LD_PRELOAD=")) *entry = new;

    int under_valgrind = 0;
    EACH_LOADED(it) under_valgrind |= after(file_of(it->l_name), "vgpreload_core") != NULL;
    if (under_valgrind || !getauxval(AT_BASE)) arguments = kernels_arguments();
    if (!arguments) refuse(failure);
    if (under_valgrind) {
        /* No sanitizer is here, and libc has not set environ yet. */
        environ = environment;
        execvp(*arguments, arguments);
    }
    long size = syscall(SYS_readlinkat, (long)AT_FDCWD, "/proc/self/exe", path, sizeof path - 1);
    if (size > 0 && !under_valgrind) {
        path[size] = 0;
        /* The name by which it was called stays the name of the process. */
        const char *called = (const char *)getauxval(AT_EXECFN);
        syscall(SYS_execve, called && is_same_file(called, path) ? called : path, arguments, environment);
    }
    refuse(failure);
}

/* Takes the stubs off the end of LD_PRELOAD, since a child may want the other ABI. */
static void drop_stubs(char *list) {
    for (char *end = list + length(list); end > list; end--)
        if (*end == ':') {
            if (!is_stub(end + 1)) return;
            *end = 0;
        }
}

/* Each copy of an Open MPI program would be a world of one, and do the whole job's work. */
static void refuse_open_mpi(char **environment) {
    const char *size = variable(environment, "PMI_SIZE="), *alone = variable(environment, "TWILL_SINGLETON=");
    if (!size || is_file(size, "1") || variable(environment, "OMPI_COMM_WORLD_SIZE=")) return;
    const char *const yes[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; alone && i < COUNT(yes); i++)
        if (is_file(alone, yes[i])) return;
    refuse("twill: this program uses Open MPI, whose ABI Twill does not have; rebuild it with "
           "Twill's mpicc. To run it as a world of one, set TWILL_SINGLETON=on\n");
}

/* The library is linked with -z initfirst, so the other MPI library has not run yet. */
__attribute__((constructor)) static void start(int count, char **arguments, char **environment) {
    (void)count;
    unsigned wanted = 0, others = 0, preloaded = 0;
    Path path;
    for (size_t i = 0; i < COUNT(open_mpi); i++)
        if (needs(_r_debug.r_map, open_mpi[i])) refuse_open_mpi(environment);
    char *list = variable(environment, "LD_PRELOAD=");
    for (size_t i = 0; i < COUNT(served); i++) {
        EACH_LOADED(it) {
            if (is_stub(it->l_name)) continue;
            wanted |= needs(it, served[i]) << i;
            if (is_file(it->l_name, served[i])) others |= !is_same_file(it->l_name, beside(path, "", served[i])) << i;
        }
        /* By name, since a stub that is named but not loaded would be named again without end. */
        for (const char *it = list, *name; it && *it; it++)
            if ((name = after(it, "twill-")) && after(name, served[i])) preloaded |= 1u << i;
    }
    if (wanted & others & ~preloaded) restart(wanted & ~preloaded, arguments, environment);
    if (wanted && list) drop_stubs(list);
}

typedef void *Dlopen(const char *, int);

static Dlopen *next_dlopen(void) { return (Dlopen *)dlsym(RTLD_NEXT, "dlopen"); }

/* Loads the stubs, and returns the file to open in place of `file`. */
__attribute__((noinline)) static const char *redirect(const char *file) {
    static atomic_int loaded;
    if (!atomic_load(&loaded)) {
        Dl_info self;
        Path path;
        /* Other threads may be changing the list of libraries by now. */
        if (!dladdr(served, &self) || length(self.dli_fname) >= PATH_MAX) return file;
        append(path, self.dli_fname);
        char *name = append((char *)file_of(path), "twill-");
        for (size_t i = 0; i < COUNT(served); i++) {
            append(name, served[i]);
            next_dlopen()(path, RTLD_LAZY | RTLD_LOCAL);
        }
        atomic_store(&loaded, 1);
    }
    for (size_t i = 0; i < COUNT(served); i++)
        if (is_file(file, served[i])) return served[i];
    return file;
}

void *dlopen(const char *file, int mode) {
    if (file) file = redirect(file);
    /* It must be a tail call: the loader finds the caller's RUNPATH by the return address. */
    return next_dlopen()(file, mode);
}

/* Open MPI's MPI_Init calls this in another of its libraries. So a library or an interpreter's
 * module may be linked to Open MPI, as long as it does not start it. */
int opal_init_util(int *count, char ***arguments) {
    for (size_t i = 0; i < COUNT(open_mpi); i++)
        if (next_dlopen()(open_mpi[i], RTLD_LAZY | RTLD_NOLOAD)) refuse_open_mpi(environ);
    int (*real)(int *, char ***) = dlsym(RTLD_NEXT, "opal_init_util");
    Dl_info caller;
    if (!real && dladdr(__builtin_return_address(0), &caller))
        real = dlsym(next_dlopen()(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "opal_init_util");
    return real ? real(count, arguments) : -1;
}

/* AddressSanitizer must be first, or another library could interpose its calls. This interposes only
 * dlopen, which it passes on. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
