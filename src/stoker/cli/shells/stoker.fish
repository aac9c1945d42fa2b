function __stoker_words
    set -l line (commandline --current-process --cut-at-cursor | string collect)
    set -l found (stoker completion fish --line="$line" 2>/dev/null)
    if set -q found[1]
        printf '%s\n' $found
    else
        __fish_complete_path (commandline --current-token)
    end
end
complete --command stoker --no-files --arguments '(__stoker_words)'
