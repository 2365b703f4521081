# shellcheck shell=bash disable=SC2154
# Starts and stops the machines. "outside" is a network namespace with a bridge and no route out.
# A node is a set of all namespaces, on that bridge, with a disk that outlasts it.

network=192.168.88

# pid_of MACHINE checks the cgroup, since after a reboot the number may be another process's.
pid_of() {
	local pid
	pid=$(cat "$state/$1/pid" 2>/dev/null || true)
	grep -qs "/switchyard-cluster-[0-9]*/$1" "/proc/${pid:-0}/cgroup" || die "$1 is not running"
	echo "$pid"
}

run() {
	local pid
	pid=$(pid_of outside)
	(($#)) || set -- "${SHELL:-bash}"
	# Without these, kubectl and Helm would keep caches in the user's home.
	KUBECACHEDIR=$state/caches/kubectl HELM_CACHE_HOME=$state/caches/helm KUBECONFIG=$state/kubeconfig \
		NO_PROXY='*' no_proxy='*' nsenter --target="$pid" --net "$@"
}

on() {
	local pid
	pid=$(pid_of "$1")
	nsenter --target="$pid" --all env -i HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin TERM="${TERM:-dumb}" "${@:2}"
}

start_network() {
	make_cgroups
	mkdir "$state/outside"
	(
		join_cgroup outside
		# shellcheck disable=SC2016 # the inner shell expands it
		exec setsid unshare --net sh -c 'echo $$ >"$0" && exec sleep infinity' "$state/outside/pid"
	) </dev/null &>"$state/outside/log" &
	within 10 test -s "$state/outside/pid"
	# A new namespace inherits the machine's setting, and this one must not route.
	run sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'
	run ip -batch - <<-END
		link set lo up
		link add lan up address 02:00:00:00:88:01 type bridge
		address add $network.1/24 dev lan
	END
}

start() {
	local node=$1 dir=$state/$1 outside
	[[ ! -f $dir/pid ]] || die "$node is running already"
	outside=$(pid_of outside)
	mkdir -p "$dir"
	(
		join_cgroup "$node"
		# setsid's child is the first process of the PID namespace, and no parent stays behind in its cgroup.
		exec nsenter --target="$outside" --net unshare --net --mount --uts --ipc --pid --cgroup setsid --fork \
			"$parts/boot" "$node" $network "$dir" "$cache"
	) </dev/null &>"$dir/boot.log" &
	within 10 test -s "$dir/pid"
	run ip link add "$node" up master lan type veth peer name eth0 address "02:00:00:00:88:1${node#node}" netns "$(<"$dir/pid")"
	(within 60 test -S "/proc/$(<"$dir/pid")/root/run/containerd/containerd.sock") || die "$node did not boot: $(<"$dir/boot.log")"
}

stop() {
	# The link goes first, so that peers hear nothing more, as when a machine loses power.
	run ip link delete "$1"
	within 60 empty_cgroup "$1"
	rm "$state/$1/pid"
}
