# shellcheck shell=bash
# Completion for mayfly. The build adds _mayfly_describe, which it makes from the commands' help.

# Offers those lines of standard input that begin with $1.
_mayfly_offer() {
	local line
	while IFS= read -r line; do
		# bash replaces only the last fragment of a word that holds a colon or an equals sign.
		[[ $line != "$1"* ]] || COMPREPLY+=("${line:${#1}-${#fragment}}")
	done
}

# Offers values of the kind $1 that begin with $2.
_mayfly_values() {
	case $1 in
	file) compopt -o default ;;
	folder) compopt -o dirnames ;;
	image) _mayfly_offer "$2" < <("$program" image list --quiet 2>/dev/null) ;;
	sandbox) _mayfly_offer "$2" < <("$program" ps 2>/dev/null | awk 'NR > 1 { print ($2 == "-" ? $1 : $2) }') ;;
	words*) _mayfly_offer "$2" < <(tr -s ' ' '\n' <<<"${1#words }") ;;
	esac
}

# Sets `words` to the arguments up to the cursor, joined again where bash has split them.
_mayfly_words() {
	local piece rest=${COMP_LINE:0:COMP_POINT}
	for piece in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
		[[ ${#words[@]} -gt 0 && $rest != [[:space:]]* ]] || words+=("")
		rest=${rest#"${rest%%[![:space:]]*}"}
		words[-1]+=${rest:0:${#piece}}
		rest=${rest:${#piece}}
	done
	words=("${words[@]:1}")
}

_mayfly() {
	local program=${1/#\~/$HOME} fragment=$2 command=mayfly actions operand names
	local word words=() awaited=flag ended=
	local -A options
	_mayfly_words
	_mayfly_describe "$command"
	for word in "${words[@]:0:${#words[@]}-1}"; do
		if [[ $awaited != flag ]]; then
			awaited=flag
		elif [[ $word == -- ]]; then
			ended=yes
		elif [[ $word == -* && ! $ended ]]; then
			awaited=${options[$word]:-flag}
		elif [[ $actions ]]; then
			[[ " $actions " == *" $word "* ]] || return 0
			command+=" $word"
			_mayfly_describe "$command"
		elif [[ $names ]]; then
			names=
		elif [[ $operand == command ]]; then
			ended=yes
		fi
	done
	word=${words[-1]}
	if [[ $awaited != flag ]]; then
		_mayfly_values "$awaited" "$word"
	elif [[ $word == --*=* && ! $ended ]]; then
		_mayfly_values "${options[${word%%=*}]:-text}" "${word#*=}"
	elif [[ $word == -* && ! $ended ]]; then
		_mayfly_values "words ${!options[*]}" "$word"
	elif [[ $actions ]]; then
		_mayfly_values "words $actions" "$word"
	else
		_mayfly_values "${names:-$operand}" "$word"
	fi
}

complete -F _mayfly mayfly
