// Real review bodies of mixed size, each sent with a fresh uid.

import exec from "k6/execution";

/** @typedef {{uid: string, namespace: string, denied: boolean, body: string}} Review */

/** @type {(name: string) => any} */
const load = (name) => JSON.parse(open(`../tests/reviews/${name}.json`));

/** @type {(review: any) => string} */
function template(review) {
  Object.assign(review.request, { uid: "@UID", name: "@NAME", namespace: "@NAMESPACE" });
  return JSON.stringify(review);
}

const large = load("secret-create");
// Filled in when it is sent, or each of thousands of callers would keep a copy.
large.request.object.data = { bundle: "@PADDING" };

/** Bodies of 1, 7, 12 and 250 KB, each with its cumulative share. @type {[number, string][]} */
const MIX = [
  [0.2, template(load("secret-create"))],
  [0.25, template(load("configmap-create-v1beta1"))],
  [0.75, template(load("pod-create"))],
  [0.99, template(load("deployment-update"))],
  [1, template(large)],
];

/**
 * The demo webhook denies names that start with "deny".
 * @returns {Review}
 */
export function nextReview() {
  const pick = Math.random();
  const uid = `${exec.vu.idInTest}-${exec.vu.iterationInScenario}-${Math.random()}`;
  const denied = Math.random() < 0.2;
  const namespace = Math.random() < 0.2 ? "payments" : "shop";
  const [, text] = MIX.find(([share]) => pick < share) ?? MIX[0];
  const body = text.replace("@UID", uid).replace("@NAMESPACE", namespace).replace("@NAME", denied ? "deny-me" : "fine");
  return { uid, namespace, denied, body: pick < 0.99 ? body : body.replace("@PADDING", "x".repeat(250000)) };
}
