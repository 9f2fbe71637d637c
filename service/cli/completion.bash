# shellcheck shell=bash
# Bash completion for lockstep. It reads commands and options from --help, and falls back to files.

_lockstep() {
  local word=${COMP_WORDS[COMP_CWORD]} command=() pattern='^  [a-z]+'
  ((COMP_CWORD > 1)) && command=("${COMP_WORDS[1]}")
  [[ ${command[*]} == bench ]] && ((COMP_CWORD > 2)) && command+=(allreduce)
  [[ $word == -* ]] && pattern='--[a-z][-a-z]*'
  mapfile -t COMPREPLY < <(compgen -W "$("$1" "${command[@]}" --help 2>/dev/null |
    grep -oE -- "$pattern")" -- "$word")
}

complete -o default -F _lockstep lockstep
