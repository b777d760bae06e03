# shellcheck shell=sh disable=SC2154,SC2086 # The wrapper sets $prefix, $version and $compiler, which may be several words.
# Finds or compiles Twill's Fortran modules for a compiler. Their files suit only the version that made them.

refuse() {
    echo "${0##*/}: $*" >&2
    exit 1
}

default_compiler() {
    for name in gfortran flang flang-new ifx; do
        if command -v "$name" >/dev/null; then echo "$name" && return; fi
    done
    return 1
}

# A build system that asks the wrapper for flags compiles with $FC, unless that is itself a wrapper.
usual_compiler() {
    name=${FC:-}
    name=${name%% -*}
    case ${name##*/} in
        mpi* | *scorep*) ;;
        *gfortran* | *flang* | ifx | ifort | nvfortran) echo "$FC" && return ;;
    esac
    default_compiler || refuse "found no Fortran compiler; install gfortran, or name one in MPICH_FC"
}

# Compiles the modules in the current folder. The objects hold the comparisons of handles and MPI_Sizeof.
compile_modules() {
    set -- mpi
    # The library must know how a compiler describes an array.
    case $version in
        GNU\ Fortran*\)\ [1-7].*) ;;
        GNU\ Fortran*\)\ 1[2-9].* | GNU\ Fortran*\)\ [2-9][0-9].*) set -- mpi mpi_f08_gnu ;;
        GNU\ Fortran* | *flang*\ version* | ifx\ * | ifort\ *) set -- mpi mpi_f08 ;;
    esac
    for module; do
        "$origin"$compiler -w -O1 -fPIC -c "$sources/$module.f90" || return
    done
    ar rcs libtwill_modules.a ./*.o && rm ./*.o && chmod -R a+rX .
    [ $# = 2 ] || echo "${0##*/}: mpi_f08 is not available with $compiler; mpi and mpif.h are" >&2
}

# Prints $place/$key, and links it for pkg-config if the compiler is the default.
found() {
    if [ "$compiler" = "$(default_compiler)" ] && [ "$(readlink "$place/default")" != "$key" ]; then
        ln -sfn "$key" "$place/default" 2>/dev/null || :
    fi
    echo "$place/$key"
}

# Prints the folder of the modules for $compiler.
find_modules() {
    sources=$prefix/share/twill/fortran
    # Flags may change the modules, and machines of several kinds may share a home.
    flags=${compiler#"${compiler%% -*}"}
    key=$({ echo "$version$flags" && uname -m && cat "$sources"/*.f90; } | cksum)
    key=${key%% *}
    private=${TMPDIR:-/tmp}/twill-fortran-$(id -u)
    set -- "$prefix/lib/twill/fortran" "${XDG_CACHE_HOME:-${HOME:-/dev/null}/.cache}/twill/fortran"
    for place; do
        if [ -d "$place/$key" ]; then found && return; fi
    done
    for place in "$@" "$private"; do
        if [ "$place" = "$private" ]; then
            # Another user could have put other code there.
            mkdir -m 700 "$place" 2>/dev/null || [ "$(stat -c %u:%A "$place" 2>/dev/null | tr S -)" = "$(id -u):drwx------" ] || break
            if [ -d "$place/$key" ]; then found && return; fi
        fi
        { mkdir -p "$place" && scratch=$(mktemp -d "$place/new.XXXXXX"); } 2>/dev/null || continue
        # The compiler may be named by a relative path, and writes its modules where it runs.
        case ${compiler%% *} in [!/]*/*) origin=$PWD/ ;; *) origin= ;; esac
        (cd "$scratch" && compile_modules) >&2 && compiled=yes || compiled=
        # Of several that compile at once, the first to finish wins.
        [ -z "$compiled" ] || mv -T "$scratch" "$place/$key" 2>/dev/null || :
        rm -rf "$scratch"
        [ -d "$place/$key" ] || refuse "$compiler cannot compile the modules in $sources"
        found && return
    done
    refuse "cannot write the Fortran modules in $1, $2 or $private"
}
