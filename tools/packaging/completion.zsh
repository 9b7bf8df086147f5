#compdef mayfly
# Completion for mayfly. The build adds a function for each command, which it makes from the help.

_mayfly_images() {
	local -a expl images=(${(f)"$($program image list --quiet 2>/dev/null)"})
	_wanted images expl image compadd -a images
}

_mayfly_sandboxes() {
	local -a expl names=(${(f)"$($program ps 2>/dev/null | awk 'NR > 1 { print ($2 == "-" ? $1 : $2) }')"})
	_wanted sandboxes expl sandbox compadd -a names
}

# Goes on with the command or action that follows the function $1's own.
_mayfly_descend() {
	local next=$@[-1]_$words[1]_arguments
	(( $+functions[$next] )) && $next
}

_mayfly() {
	local program=${${(Q)words[1]}/#\~/$HOME}
	_mayfly_arguments
}
