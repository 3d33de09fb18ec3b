#!/bin/sh
# The protocol with curl alone: two-step episodes that pay 1 and then 2, until training finishes.
# Start `longrein train --set stop.episodes=3`, then `sh episodes.sh`.
set -eu

address=${LONGREIN_ADDRESS:-http://127.0.0.1:9900}

# The server answers a repeated request with its first reply, so curl may retry freely.
post() {
    # The token goes through a pipe, since other users can read a command line.
    answer=$(printf 'Authorization: Bearer %s\n' "${LONGREIN_TOKEN:-}" |
        curl --silent --show-error --retry 6 --retry-all-errors --header @- \
            --data-binary "$1" "${address%/}/v1")
    printf '%s\n' "$answer"
    case $answer in
        *'"code":"finished"'*) echo "Training has finished." && exit 0 ;;
        *'"code":"'*) exit 1 ;;
    esac
}

request() {
    seq=$((seq + 1))
    post '{"type": "request", "session": "'"$session"'", "seq": '$seq', "calls": ['"$1"']}'
}

post '{"type": "hello", "version": 1, "name": "curl",
       "observation_space": {"type": "box", "shape": [2]},
       "action_space": {"type": "discrete", "n": 2}}'
session=${answer#*'"session":"'}
session=${session%%'"'*}
seq=0
episode=0

while true; do
    episode=$((episode + 1))
    request '{"call": "start_episode", "episode": '$episode'},
             {"call": "get_action", "episode": '$episode', "observation": [0.5, 1.5]}'
    request '{"call": "log_returns", "episode": '$episode', "reward": 1},
             {"call": "get_action", "episode": '$episode', "observation": [2.5, 0.5]}'
    request '{"call": "log_returns", "episode": '$episode', "reward": 2},
             {"call": "end_episode", "episode": '$episode'}'
done
