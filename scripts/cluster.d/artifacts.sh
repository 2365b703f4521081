# shellcheck shell=bash disable=SC2154
# Makes the nodes' disk and the images, with no registry. Each is made again only when its inputs change.

# outdated NAME FILE... reports whether NAME was last made from other contents. `made NAME` records the new ones.
outdated() {
	cat "${@:2}" | cksum >"$cache/stamps/$1.next"
	! cmp -s "$cache/stamps/$1"{,.next}
}
made() { mv "$cache/stamps/$1"{.next,}; }

# Runs a command whose buildah has a store of its own, and whose mounts end with it.
with_own_store() {
	printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "%s"\n' "$cache/store" "$cache/store-run" >"$cache/storage.conf"
	CONTAINERS_STORAGE_CONF=$cache/storage.conf unshare --mount "$@"
}

build() {
	mkdir -p "$cache"/{stamps,images,context}
	build_disk &
	local disk=$!
	build_switchyard "$root" dev
	[[ ! ${CLUSTER_RELEASED:-} ]] || build_switchyard "$CLUSTER_RELEASED" released
	build_kubernetes
	wait $disk
}

build_disk() {
	local packages=containerd,runc,containernetworking-plugins,iptables,nftables,conntrack,iproute2,tini,procps,curl,mount program
	if outdated disk <(echo $packages); then
		"$root/scripts/debian-root" "$cache/disk.tar" --include=$packages
		rm -rf "$cache/disk" && mkdir "$cache/disk"
		tar -C "$cache/disk" -xf "$cache/disk.tar" && rm "$cache/disk.tar"
		made disk
	fi
	for program in kubeadm kubelet etcd; do cp -uL "$(command -v $program)" "$cache/disk/usr/local/bin/"; done
}

build_switchyard() { # CHECKOUT TAG
	# A package's build ID covers only its own source and its direct imports, so all of them count.
	outdated "switchyard-$2" "$1/deploy/Dockerfile" <(CGO_ENABLED=0 go list -C "$1" -buildvcs=false -deps -export -f '{{.BuildID}}' ./cmd/...) || return 0
	with_own_store "$root/scripts/images" --offline --builder=buildah --source="$1" --registry=localhost --tag="$2" --save="$cache/images"
	made "switchyard-$2"
}

build_kubernetes() {
	local context=$cache/context version program
	version=$(kubeadm version --output=short)
	ln -f "$root/.tools/debian-$(go env GOHOSTARCH).tar" "$context/debian.tar"
	CGO_ENABLED=0 go build -C "$root" -buildvcs=false -ldflags='-s -w' -o "$context/" ./test/e2e/workload
	for program in kube-{apiserver,controller-manager,scheduler,proxy} busybox; do cp -uL "$(command -v "$program")" "$context/"; done
	for program in kube-{apiserver,controller-manager,scheduler}; do build_image "$program:$version" static "$program"; done
	build_image "kube-proxy:$version" debian kube-proxy
	build_image switchyard-workload:dev debian workload
	build_image pause:dev pause busybox
}

build_image() { # NAME:TAG TARGET PROGRAM
	local image=localhost/$1 archive=$cache/images/${1%:*}.tar
	outdated "$1" "$parts/Dockerfile" "$cache/context/$3" || return 0
	with_own_store buildah build --quiet --layers --isolation=chroot --network=host --pull-never \
		--file="$parts/Dockerfile" --target="$2" --build-arg="PROGRAM=$3" --tag="$image" "$cache/context" >/dev/null
	rm -f "$archive"
	with_own_store buildah push --quiet "$image" "docker-archive:$archive:$image"
	say "built $image"
	made "$1"
}
