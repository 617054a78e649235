# For the scripts beside this one, whose arguments are: BUILD [CONFORMANCE [ITS OPTIONS...]]
set -euo pipefail
build=$1
cases=${2:-}
options=("${@:3}")

levels_of() { # COMMAND...
    "$@" --version 2>/dev/null | sed -n 's/^instruction sets: //p'
}

offers() { # LEVELS COMMAND...
    local got
    got=$(levels_of "${@:2}")
    [ "$got" = "$1" ] || { echo "${*:2} offers '$got', not '$1'" && false; }
}

conforms() { # LEVEL SCOPE PROGRAM OPTION...
    [ -n "$cases" ] || return 0
    echo "Conformance on $1:"
    "$(dirname "$0")/../conformance" "$cases" "$2" "$3" "${options[@]}" "${@:4}" --extra="--isa $1"
}
