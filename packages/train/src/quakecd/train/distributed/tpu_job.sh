# On each worker: `JOB start COMMAND...` or `JOB stop`. Either shows the output of the job, and exits with its status.
job=~/.cache/quakecd/jobs/$1 action=$2
shift 2
mkdir -p ~/.cache/quakecd/jobs

# gcloud runs this again whenever its connection drops, so the job is detached from ssh, and is started only once.
if [ "$action" = stop ]; then
    [ -e "$job/status" ] || kill -TERM "$(cat "$job/program")"
elif mkdir "$job" 2>/dev/null; then
    touch "$job/out" "$job/err"
    setsid sh -c '"$@" & echo $! >"$0/program"; wait $!; echo $? >"$0/status"' "$job" "$@" \
        </dev/null >"$job/out" 2>"$job/err" &
    echo $! >"$job/supervisor"
fi

follow() { tail --follow --lines=+1 --pid="$(cat "$job/supervisor")" "$job/$1"; }
follow err >&2 &
follow out
wait $!
exit "$(cat "$job/status" || echo 1)"
