# Shared by the scripts in this folder, which source it. It moves to the project's root.
set -euo pipefail
if [[ ${REDIS_SERVER:-} == */* ]]; then
  REDIS_SERVER=$(cd "$(dirname "$REDIS_SERVER")" && pwd)/$(basename "$REDIS_SERVER")
fi
if [ -d "${POSTGRES_BIN:-}" ]; then
  POSTGRES_BIN=$(cd "$POSTGRES_BIN" && pwd)
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."

apt_install() {
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}

# need COMMAND APT_PACKAGE BREW_FORMULA
need() {
  if command -v "$1" >/dev/null; then
    return
  elif command -v apt-get >/dev/null; then
    echo "$1 is missing, so it will now be installed: apt-get install $2"
    apt_install "$2"
  elif command -v brew >/dev/null; then
    echo "$1 is missing, so it will now be installed: brew install $3"
    brew install "$3"
  else
    echo "$1 is missing, and there is neither apt nor Homebrew to install it" >&2
    exit 1
  fi
}

need_redis() {
  if [ -z "${REDIS_SERVER:-}" ]; then
    need redis-server redis-server redis
    REDIS_SERVER=redis-server
  elif ! command -v "$REDIS_SERVER" >/dev/null; then
    echo "REDIS_SERVER is $REDIS_SERVER, which is not a program; give a path such as /usr/bin/redis-server" >&2
    exit 1
  fi
  export REDIS_SERVER
}

# The tests find it as this does: in POSTGRES_BIN, in Debian's directory, or on the path.
need_postgres() {
  if [ -n "${POSTGRES_BIN:-}" ]; then
    [ -x "$POSTGRES_BIN/initdb" ] && return
    echo "POSTGRES_BIN is $POSTGRES_BIN, which has no initdb; give a directory such as /usr/lib/postgresql/15/bin" >&2
    exit 1
  elif ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
    need initdb postgresql postgresql
  fi
}

# features_of MANIFEST. Prints one on each line.
features_of() {
  sed -n '/^\[features\]/,/^$/s/ = .*//p' "$1"
}

is_listening() {
  (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

free_port() {
  local port
  while port=$((12000 + RANDOM % 10000)) && is_listening "$port"; do :; done
  echo "$port"
}

wait_for_port() {
  for _ in $(seq 100); do
    is_listening "$1" && return
    sleep 0.05
  done
  echo "nothing is listening on port $1" >&2
  return 1
}

# start_redis PORT. Sets redis_pid.
start_redis() {
  "$REDIS_SERVER" --bind 127.0.0.1 --port "$1" --save '' --dir "${TMPDIR:-/tmp}" --dbfilename "unused-$$.rdb" >/dev/null &
  # shellcheck disable=SC2034 # The caller reads it.
  redis_pid=$!
  wait_for_port "$1"
}

# start_postgres PORT FOLDER, where the folder is new and empty. Sets postgres_pid.
start_postgres() {
  local bin=${POSTGRES_BIN:-} unprivileged=()
  [ -n "$bin" ] || bin=$(compgen -G '/usr/lib/postgresql/*/bin' | sort -V | tail -n 1) || bin=$(dirname "$(command -v initdb)")
  # Postgres refuses to run as root.
  if [ "$(id -u)" = 0 ]; then
    chown 65534 "$2"
    unprivileged=(setpriv --reuid 65534 --regid 65534 --clear-groups)
  fi
  (cd "$2" && "${unprivileged[@]}" "$bin/initdb" --no-sync --no-locale -A trust -U postgres data >/dev/null)
  (cd "$2" && exec "${unprivileged[@]}" "$bin/postgres" -D data -h 127.0.0.1 -p "$1" -k '' -F 2>/dev/null) &
  # shellcheck disable=SC2034 # The caller reads it.
  postgres_pid=$!
  wait_for_port "$1"
}
