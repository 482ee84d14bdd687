"""The shell scripts with which a `CommandWorkspace` uses files and runs programs.

They need only a POSIX shell and POSIX utilities. Each gets its values in variables, and ends by
calling `finish STATUS`, which `Connection` defines. A status is `ok`, the name of an errno, or a
word that `CommandWorkspace` has a message for.

A variable that is set before a program starts is named `qi_...`, so that it does not replace one
that the far side exports.
"""

import os

from qi_core._util.aio import call_off_loop

_PRINTF_BYTES = 16_000
"""The data for one `printf`. It is not built into every shell, so its argument must stay short."""
_PLAIN_BYTES = frozenset([*range(32, 127), *b"\n\t"]) - frozenset(b"'\\%")
_PRINTF_ESCAPES = [chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in range(256)]


def quote(text: str) -> bytes:
    """Return the shell word that stands for a text. Raises ValueError if there is none."""
    data = os.fsencode(text)
    if b"\0" in data:
        raise ValueError("embedded null byte")
    return b"'" + data.replace(b"'", b"'\\''") + b"'"


def assign(**values: str) -> bytes:
    """Return the lines that set these shell variables."""
    return b"".join(b"%s=%s\n" % (name.encode(), quote(value)) for name, value in values.items())


async def content_function(data: bytes) -> bytes:
    """Return the definition of the shell function `content`, which prints the data.

    Data cannot simply follow the script, because some shells read ahead on their standard input.
    """

    def define() -> bytes:
        lines = [b"content() {\n:\n"]
        for start in range(0, len(data), _PRINTF_BYTES):
            text = data[start : start + _PRINTF_BYTES].decode("latin-1").translate(_PRINTF_ESCAPES)
            lines.append(b"printf -- '%s' || return\n" % text.encode())
        return b"".join([*lines, b"}\n"])

    if len(data) <= _PRINTF_BYTES:
        return define()
    definition: bytes = await call_off_loop(define)
    return definition


ENTER_ROOT = rb"""
cd -P "$qi_root" 2>/dev/null || finish no-root
"""

PATHS = rb"""
export LC_ALL=C
unset QUOTING_STYLE
root=${PWD%/}
case $given in
  /*) ;;
  '~' | '~/'*) given=${HOME:-/}/${given#?} ;;
  *) given=$root/$given ;;
esac

# Sets `target` to a link's text. The dot keeps the shell from dropping a final newline.
read_link() {
  if target=$(readlink -n "$1" 2>/dev/null && echo .); then
    target=${target%.}
  else
    target=$(ls -ldn "$1" && echo .) || finish failed
    target=${target#*"$1 -> "}
    target=${target%??}
  fi
}

# Sets `real` to an absolute path with its links followed. For / it is empty.
follow() {
  rest=$1/ real= links=0
  while [ -n "$rest" ]; do
    name=${rest%%/*} rest=${rest#*/}
    case $name in
      '' | .) continue ;;
      ..) real=${real%/*}; continue ;;
    esac
    if [ -L "$real/$name" ]; then
      links=$((links + 1))
      [ "$links" -le 40 ] || finish ELOOP
      read_link "$real/$name"
      case $target in /*) real= ;; esac
      rest=$target/$rest
    else
      real=$real/$name
    fi
  done
}

require_inside() {
  case $real/ in "$root"/*) ;; *) finish outside ;; esac
}

# Finishes if something other than a missing folder is in the way to `real`.
require_reachable() {
  above=${real%/*}
  while [ -n "$above" ] && [ ! -e "$above" ]; do above=${above%/*}; done
  [ -d "${above:-/}" ] || finish ENOTDIR
  [ -x "${above:-/}" ] || finish EACCES
}

require_existing() {
  [ -e "${real:-/}" ] || [ -L "$real" ] || { require_reachable; finish ENOENT; }
}

# Opening a pipe or a device could block for ever.
require_regular() {
  [ ! -d "$real/" ] || finish folder
  [ -f "$real" ] || finish special
}
"""

RESOLVE = rb"""
follow "$given"
require_inside
printf %s "${real#"$root"}"
finish ok
"""

READ = rb"""
follow "$given"
require_inside
require_existing
require_regular
[ -r "$real" ] || finish EACCES
size=$(wc -c <"$real") || finish failed
[ $((size)) -le "$limit" ] || finish "large $((size))"
cat "$real" || finish failed
finish ok
"""

LIST = rb"""
follow "$given"
require_inside
require_existing
[ -d "$real/" ] || finish ENOTDIR
[ -r "$real/" ] && cd "$real/" 2>/dev/null || finish EACCES
for item in ./* ./.[!.]* ./..?*; do
  if [ -L "$item" ]; then kind=link
  elif [ -f "$item" ]; then kind=file
  elif [ -d "$item" ]; then kind=folder
  elif [ -e "$item" ]; then kind=other
  else continue
  fi
  printf '%s/%s\000' "$kind" "${item#./}"
done
finish ok
"""

REMOVE = rb"""
while [ "$given" != "${given%/}" ]; do given=${given%/}; done
follow "${given%/*}"
if [ -L "$real/${given##*/}" ]; then real=$real/${given##*/}; else follow "$given"; fi
require_inside
[ "$real" != "$root" ] || finish is-root
require_existing
if [ -d "$real" ] && [ ! -L "$real" ]; then rmdir "$real"; else rm -f "$real"; fi || finish failed
finish ok
"""

WRITE = rb"""
# The whole content has arrived by now, so the write ends even if the connection does not last.
trap '' HUP INT TERM PIPE
follow "$given"
require_inside
new=${real%/*}/.qi-$qi_token.tmp

# This goes through `cat`, which names the cause of a failure where `printf` may not.
fill() { content 2>/dev/null | cat >"$1" && [ $(($(wc -c <"$1"))) -eq "$size" ]; }

# Prints a file's mode, number of hard links, owner and group.
attributes() {
  ls -ldn "$1" | { read -r mode count owner group rest; echo "$mode $count $owner $group"; }
}

# `dd` sets the length last, so that the old content still has its blocks if the disk is full.
overwrite() {
  cat "$1" 1<>"$real" && dd if=/dev/null of="$real" bs=1 seek=$(($(wc -c <"$1"))) 2>/dev/null
}

if [ ! -e "${real:-/}" ]; then
  require_reachable
  mkdir -p "${real%/*}/" && fill "$new" && mv -f "$new" "$real" && finish ok
  rm -f "$new" 2>/dev/null
  finish failed
fi
require_regular
[ -w "$real" ] || finish EACCES
if cp -p "$real" "$new" 2>/dev/null && [ "$(attributes "$new")" = "$(attributes "$real")" ]; then
  fill "$new" || { rm -f "$new"; finish failed; }
  mv -f "$new" "$real" 2>/dev/null && finish ok
fi
rm -f "$new" 2>/dev/null

# A rename is impossible, or would lose the file's hard links or its owner.
copies=${TMPDIR:-/tmp}/qi-write-$qi_token
mkdir -m 700 "$copies" || finish failed
result=failed
if cat "$real" >"$copies/old" && fill "$copies/new"; then
  overwrite "$copies/new" && result=ok || overwrite "$copies/old" || finish "damaged $copies/old"
fi
rm -rf "$copies"
finish "$result"
"""

RUN = rb"""
cd -P "$qi_folder" 2>/dev/null || finish no-folder
qi_has_proc=
{ read -r qi_stat </proc/self/stat; } 2>/dev/null && [ "${qi_stat%% *}" = $$ ] && qi_has_proc=yes

# Prints the ids of the children of the processes in $1, which is "ID|ID|...", and of the processes
# in the session or group that this shell leads. An orphan is also known by a variable that it has.
related() {
  if [ -n "$qi_has_proc" ]; then
    for file in $(LC_ALL=C grep -lsE -e "QI_COMMAND_$qi_token=" \
      -e "^[0-9]+ \(.*\) [^Z] (($1)|[0-9]+ [0-9]+ $$) " /proc/[0-9]*/stat /proc/[0-9]*/environ)
    do
      file=${file%/*}
      echo "${file##*/}"
    done
  else
    ps -A -o pid= -o ppid= -o pgid= | grep -E "^ *[0-9]+ +(($1) |[0-9]+ +$$ *\$)" |
      while read -r pid rest; do echo "$pid"; done
  fi
}

# Sends the signal $1 to all that the program started, but not to the caller, whose id is $2.
# Each process is stopped when it is found, so that it cannot start another unseen.
signal_all() {
  known="$$|$2" searched= found=
  while [ "$known" != "$searched" ]; do
    searched=$known
    for pid in $(related "$searched"); do
      case "|$known|" in *"|$pid|"*) continue ;; esac
      kill -s STOP "$pid" && known="$known|$pid" found="$found $pid"
    done
  done
  [ -z "$found" ] || { kill -s "$1" $found; kill -s CONT $found; }
}

# This shell survives a `kill 0`, and keeps its own reports of killed processes to itself.
trap : HUP INT QUIT TERM
exec 3<&0 4>&2 </dev/null 2>/dev/null

# No signal crosses a connection. The end of standard input means that the host gave up or died.
(
  trap '' HUP INT QUIT TERM
  read -r rest <&3
  qi_watcher=$(exec sh -c 'echo $PPID')
  signal_all TERM "$qi_watcher"
  sleep 1
  signal_all KILL "$qi_watcher"
) >/dev/null 4>&- &
qi_watcher=$!
exec 3<&-

# The program is in the foreground, since a shell makes a background program ignore SIGINT.
if [ -n "$qi_has_input" ]; then
  ( content 4>&- & ) | ( export "QI_COMMAND_$qi_token=1"; start )
else
  # Given a pipe, even an empty one, a program such as ripgrep would search that and not the files.
  ( export "QI_COMMAND_$qi_token=1"; start )
fi
code=$?
kill -s KILL "$qi_watcher"
wait "$qi_watcher"
signal_all KILL $$
exec 2>&4
# Some shells add 256 or 384 to a signal's number.
[ "$code" -le 255 ] || code=$((128 + code % 128))
finish "exit $code"
"""
"""Runs the function `start`, which must `exec` the program with 4 as its standard error."""
