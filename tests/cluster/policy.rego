# The demo webhook's policy and a rule on images, for Open Policy Agent.
package system

main := {
	"apiVersion": "admission.k8s.io/v1",
	"kind": "AdmissionReview",
	"response": object.union({"uid": input.request.uid}, verdict),
}

default verdict := {"allowed": true}

# Some tens of milliseconds of CPU, for the names that ask for it.
work := count([n | some n in numbers.range(1, 4000); n % 7 == 0]) if {
	contains(input.request.name, "costly")
} else := 1

verdict := {"allowed": false, "status": {"code": 403, "message": "names may not start with deny"}} if {
	startswith(input.request.name, "deny")
	work > 0
} else := {"allowed": false, "status": {"code": 403, "message": "this image is forbidden"}} if {
	input.request.object.spec.containers[_].image == "forbidden"
}
