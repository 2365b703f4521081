# shellcheck shell=bash disable=SC2154
# Keeps the cluster's processes in a cgroup subtree of their own, by which they are also found and ended.
# The file `cgroups` lists that subtree in each hierarchy.

make_cgroups() {
	local name controllers path
	name=switchyard-cluster-$(cksum <<<"$state" | cut -d ' ' -f 1)
	if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
		make_cgroup_v2 "$name"
		return
	fi
	# Below the caller's own cgroup, whatever limits it has still hold.
	while IFS=: read -r _ controllers path; do
		[[ $controllers && $controllers != name=* && -d /sys/fs/cgroup/$controllers ]] || continue
		path=/sys/fs/cgroup/$controllers${path%/}/$name
		echo "$path" >>"$state/cgroups"
		make_cgroup "$path"
	done </proc/self/cgroup
}

# In version 2 a cgroup with processes cannot hand controllers down, so the subtree hangs from the root.
make_cgroup_v2() {
	local controller subtree=/sys/fs/cgroup/$1
	echo "$subtree" >"$state/cgroups"
	mkdir "$subtree"
	for controller in cpu cpuset memory pids; do
		if ! grep -qw $controller /sys/fs/cgroup/cgroup.subtree_control; then
			echo $controller >>"$state/enabled-controllers"
			echo +$controller >/sys/fs/cgroup/cgroup.subtree_control || die "the kubelet needs the cgroup controller $controller"
		fi
		echo +$controller >"$subtree/cgroup.subtree_control"
	done
}

make_cgroup() {
	mkdir -p "$1"
	# A new cpuset of version 1 has no processor and no memory.
	[[ -f $1/cpuset.effective_cpus ]] || return 0
	cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
	cat "$1/../cpuset.mems" >"$1/cpuset.mems"
}

# join_cgroup NAME moves the calling shell.
join_cgroup() {
	local subtree pid=$BASHPID
	while read -r subtree; do
		make_cgroup "$subtree/$1"
		echo $pid >"$subtree/$1/cgroup.procs"
	done <"$state/cgroups"
}

# empty_cgroup [NAME] kills its processes and removes it. It fails until they have all ended.
empty_cgroup() {
	local subtree
	while read -r subtree; do
		[[ -d $subtree/${1:-} ]] || continue
		# shellcheck disable=SC2038 # xargs reads numbers
		find "$subtree/${1:-}" -name cgroup.procs -exec cat {} + | xargs -r kill -KILL || true
		find "$subtree/${1:-}" -depth -type d -delete || return
	done <"$state/cgroups"
}

remove_cgroups() {
	local controller
	[[ ! -f $state/cgroups ]] || within 60 empty_cgroup
	[[ -f $state/enabled-controllers ]] || return 0
	while read -r controller; do
		echo "-$controller" >/sys/fs/cgroup/cgroup.subtree_control || say "something else now uses the cgroup controller $controller"
	done <"$state/enabled-controllers"
}
