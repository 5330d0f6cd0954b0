# The demo webhook's policy and a rule on images, for Open Policy Agent.
package system

main := {
	"apiVersion": "admission.k8s.io/v1",
	"kind": "AdmissionReview",
	"response": object.union({"uid": input.request.uid}, verdict),
}

default verdict := {"allowed": true}

verdict := {"allowed": false, "status": {"code": 403, "message": "names may not start with deny"}} if {
	startswith(input.request.name, "deny")
} else := {"allowed": false, "status": {"code": 403, "message": "this image is forbidden"}} if {
	input.request.object.spec.containers[_].image == "forbidden"
}
