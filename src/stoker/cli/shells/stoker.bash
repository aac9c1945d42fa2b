_stoker() {
    local word
    COMPREPLY=()
    while IFS= read -r word; do
        COMPREPLY+=("$word")
    done < <("$1" completion bash --line="${COMP_LINE:0:COMP_POINT}" --word="$2" 2>/dev/null)
    # A finished word brings its own space. With no answer, bash completes file names.
    if ((${#COMPREPLY[@]})); then compopt -o nospace 2>/dev/null; fi
}
complete -o default -F _stoker stoker
