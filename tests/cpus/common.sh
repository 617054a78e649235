# For the scripts beside this one, whose arguments are: BUILD [CONFORMANCE [ITS OPTIONS...]]
set -euo pipefail
build=$1
cases=${2:-}
options=("${@:3}")
mapfile -t patterns <"$(dirname "$0")/../conformance-patterns"

offers() { # LEVELS COMMAND...
    local got
    got=$("${@:2}" --version 2>/dev/null | sed -n 's/^instruction sets: //p')
    [ "$got" = "$1" ] || { echo "${*:2} offers '$got', not '$1'" && false; }
}

conforms() { # LEVEL PROGRAM OPTION...
    [ -n "$cases" ] || return 0
    echo "Conformance on $1:"
    "$cases/run" "$2" "${patterns[@]}" "${options[@]}" "${@:3}" --extra="--isa $1" | grep -v '^ok '
}
