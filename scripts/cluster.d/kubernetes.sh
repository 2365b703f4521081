# shellcheck shell=bash disable=SC2154
# Makes a cluster of the machines with kubeadm, and installs Switchyard in it.

api_server=$network.11:6443
# Only the cluster's own network can reach the API server, so the token need not be secret.
token=switch.yardtestcluster0

start_cluster() { # NODES
	local node jobs=() job others
	others=$(seq -f node%g 2 "$1")
	say "booting $1 node(s)"
	{ provision node1 && init; } &
	jobs+=($!)
	for node in $others; do
		provision "$node" &
		jobs+=($!)
	done
	for job in "${jobs[@]}"; do wait "$job"; done
	jobs=()
	for node in $others; do
		join "$node" &
		jobs+=($!)
	done
	for job in "${jobs[@]}"; do wait "$job"; done
	[[ -f $state/no-cni ]] || within 120 run kubectl wait node --all --for=condition=Ready --timeout=5s
	say "Kubernetes $(kubeadm version --output=short) runs, with no kube-proxy"
}

add() { # NODE [TAINT]
	[[ ! -d $state/$1 ]] || die "there is a $1 already"
	provision "$1"
	taints=${2:+"{key: $2, effect: NoSchedule}"} join "$1"
}

remove() {
	[[ $1 != node1 ]] || die "node1 runs the API server"
	[[ ! -f $state/$1/pid ]] || stop "$1"
	rm -rf --one-file-system "${state:?}/$1"
	run kubectl delete node "$1" --ignore-not-found
}

provision() {
	local archive
	start "$1"
	for archive in "$cache"/images/*.tar; do
		archive=${archive##*/}
		[[ $1 == node1 || ! $archive =~ ^kube-(apiserver|controller|scheduler) ]] || continue
		on "$1" ctr --namespace=k8s.io images import "/images/$archive" >/dev/null
	done
	[[ -f $state/no-cni ]] || cni "$1"
}

cni() {
	on "$1" tee /etc/cni/net.d/pods.conflist >/dev/null <<-END
		{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {
		  "type": "host-local", "subnet": "10.244.${1#node}.0/24", "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/pod-addresses"}}]}
	END
}

# kubeadm_on NODE VERB... runs kubeadm with the configuration on standard input, whose last document gets the node's settings.
kubeadm_on() {
	local node=$1 provider=''
	[[ ! -f $state/external-cloud ]] || provider=external
	cat - <(echo "nodeRegistration: {imagePullPolicy: Never, taints: [${taints:-}], kubeletExtraArgs: [{name: cloud-provider, value: '$provider'}]}") >"$state/$node/var/kubeadm.yaml"
	# The checks are for a whole machine with systemd.
	on "$node" kubeadm "${@:2}" --config=/var/kubeadm.yaml --ignore-preflight-errors=all &>"$state/$node/kubeadm.log" ||
		die "kubeadm failed on $node; its logs are in $state/$node/var/log"$'\n'"$(tail -n 15 "$state/$node/kubeadm.log")"
}

init() {
	local patience=$((4 * ${CLUSTER_SLOWDOWN:-1}))m
	# A kubelet that a drill cuts off from the API server would otherwise restart it.
	mkdir -p "$state/node1/var/patches"
	echo 'spec: {containers: [{name: kube-apiserver, livenessProbe: {failureThreshold: 100}}]}' >"$state/node1/var/patches/kube-apiserver.yaml"
	kubeadm_on node1 init --skip-phases=preflight,addon <<-END
		apiVersion: kubeadm.k8s.io/v1beta4
		kind: ClusterConfiguration
		kubernetesVersion: $(kubeadm version --output=short)
		imageRepository: localhost
		networking: {podSubnet: 10.244.0.0/16}
		etcd: {external: {endpoints: ["http://127.0.0.1:2379"]}}
		# On a busy machine a lease is soon lost, and with it the process.
		scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}
		controllerManager: {extraArgs: [{name: leader-elect, value: "false"}, {name: allocate-node-cidrs, value: "false"}]}
		---
		apiVersion: kubelet.config.k8s.io/v1beta1
		kind: KubeletConfiguration
		cgroupDriver: cgroupfs
		failSwapOn: false
		oomScoreAdj: 0
		# The disk and the memory are the machine's, and an image that is collected cannot be pulled again.
		imageGCHighThresholdPercent: 100
		evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
		---
		apiVersion: kubeproxy.config.k8s.io/v1alpha1
		kind: KubeProxyConfiguration
		# The size of the conntrack table is a setting of the whole machine.
		conntrack: {maxPerCore: 0}
		---
		apiVersion: kubeadm.k8s.io/v1beta4
		kind: InitConfiguration
		localAPIEndpoint: {advertiseAddress: $network.11}
		bootstrapTokens: [{token: $token, ttl: 0s}]
		patches: {directory: /var/patches}
		timeouts: {controlPlaneComponentHealthCheck: $patience, kubeletHealthCheck: $patience, kubernetesAPICall: $patience}
	END
	(umask 077 && on node1 cat /etc/kubernetes/admin.conf >"$state/kubeconfig")
	set_pod_range node1
	# This marks the cluster as one that the drills may wreck, and gives them kubeadm's kube-proxy.
	on node1 kubeadm init phase addon kube-proxy --config=/var/kubeadm.yaml --print-manifest >"$state/kube-proxy.yaml" 2>>"$state/node1/kubeadm.log"
	run kubectl --namespace=kube-system create configmap switchyard-e2e --from-file="$state/kube-proxy.yaml" >/dev/null
}

join() {
	kubeadm_on "$1" join <<-END
		apiVersion: kubeadm.k8s.io/v1beta4
		kind: JoinConfiguration
		discovery: {bootstrapToken: {apiServerEndpoint: "$api_server", token: $token, unsafeSkipCAVerification: true}}
	END
	set_pod_range "$1"
}

# The routes between nodes are fixed, so each node's range must follow from its name.
# A kubelet may register its Node some time after kubeadm has returned.
set_pod_range() { within 60 run kubectl patch node "$1" --patch="{\"spec\": {\"podCIDR\": \"10.244.${1#node}.0/24\"}}" >/dev/null; }

install_switchyard() {
	local replicas=2
	[[ -d $state/node2 ]] || replicas=1
	say "installing Switchyard with Helm"
	run helm install switchyard "$root/deploy/chart" --namespace=kube-system --set="apiServer=https://$api_server" \
		--set=image.registry=localhost,image.tag=dev,image.pullPolicy=Never,controlPlane.replicas=$replicas,drain.port=10283 \
		--set=agent.config.mode=nftables,agent.config.clusterCIDR=10.244.0.0/16,agent.config.conntrack.maxPerCore=0 >/dev/null
	run switchyard status --wait=$((5 * ${CLUSTER_SLOWDOWN:-1}))m
}

request_through_service() {
	local url
	run kubectl apply --filename=- >/dev/null <<-END
		---
		{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {
		  replicas: 2, selector: {matchLabels: {app: web}}, template: {metadata: {labels: {app: web}}, spec: {containers: [{
		    name: web, image: "localhost/switchyard-workload:dev", command: [workload, serve],
		    readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}, lifecycle: {preStop: {httpGet: {port: 10283, path: /drain}}}}]}}}}
	END
	run kubectl expose deployment web --port=80 --target-port=8080 >/dev/null
	url=http://$(run kubectl get service web --output='jsonpath={.spec.clusterIP}')
	within 120 on node1 curl --fail --silent --show-error --max-time 5 "$url"
	echo
	echo "From node1, the Service web at $url is answered by the pod $(on node1 curl --fail --silent "$url")."
	roll_under_load "$url"
}

# roll_under_load URL shows the drain hook. The servers die at once on SIGTERM.
roll_under_load() {
	local old
	run kubectl rollout status deployment web >/dev/null
	old=$(run kubectl get pods --selector=app=web --output=name)
	# shellcheck disable=SC2016 # the node's shell expands it
	on node1 sh -c 'until [ -e /run/rolled ]; do curl --silent --max-time 5 --output /dev/null --write-out "%{http_code}\n" "$0"; done; true' "$1" >"$state/answers" &
	run kubectl rollout restart deployment web >/dev/null
	# shellcheck disable=SC2086 # a list of pods
	run kubectl wait --for=delete --timeout=$((3 * ${CLUSTER_SLOWDOWN:-1}))m $old >/dev/null
	on node1 touch /run/rolled
	wait $!
	echo "A rolling update with the drain hook and no sleep lost $(grep -cv 200 "$state/answers" || true) of $(wc -l <"$state/answers") requests. The agents held the old pods like this:"
	run kubectl --namespace=kube-system logs --selector=app.kubernetes.io/component=agent --container=agent --tail=-1 | grep -o 'Letting a pod stop.*'
}
