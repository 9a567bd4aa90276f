#!/bin/bash
# shell_loop.sh SECONDS: as chores.c, for a loop of small commands. Prints the mean alone.
echo ready
read -r
rounds=0
end=$((${EPOCHREALTIME/./} + $1 * 1000000))
while ((${EPOCHREALTIME/./} < end)); do
    /bin/true
    echo a | sed s/a/b/ > /dev/null
    rounds=$((rounds + 1))
done
times > "${file:=$(mktemp)}"
tr ms '  ' < "$file" | awk -v rounds="$rounds" '
    { seconds += 60 * ($1 + $3) + $2 + $4 }
    END { print seconds * 1e9 / rounds }'
rm "$file"
