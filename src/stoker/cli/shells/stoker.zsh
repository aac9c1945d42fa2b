#compdef stoker
_stoker() {
    local line word
    local -a finished unfinished
    for line in ${(f)"$(${(Q)words[1]} completion zsh --line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" 2>/dev/null)"}; do
        word=${line%%$'\t'*}
        line="${word//:/\\:}${${line#*$'\t'}:+:${line#*$'\t'}}"
        if [[ $word == *[/=.] ]]; then unfinished+=($line); else finished+=($line); fi
    done
    if (($#finished + $#unfinished)); then
        _describe stoker finished -- unfinished -S ''
    else
        _files
    fi
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _stoker "$@"
else
    (($+functions[compdef])) || { autoload -Uz compinit && compinit }
    compdef _stoker stoker
fi
