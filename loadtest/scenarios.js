// The k6 scenarios. docs/performance.md lists the settings.

import { sleep } from "k6";
import exec from "k6/execution";
import http from "k6/http";
import { Counter, Trend } from "k6/metrics";

import { nextReview } from "./reviews.js";

const SCENARIO = __ENV.SCENARIO || "steady";
const SECONDS = Number(__ENV.SECONDS || 30);
// The busy webhook can answer 53 a second, and needs most of that for its burst.
const RATE = SCENARIO === "busy" ? 5 : Number(__ENV.RATE || 200);
// In a flood each review waits until its timeout. Each VU keeps its own connections, where the apiserver has
// one pool, so with any longer wait k6's idle connections would pass the proxy's `limits.connections`.
const TIMEOUT_SECONDS = Number(__ENV.TIMEOUT_SECONDS || ({ busy: 10, flood: 3 }[SCENARIO] ?? 5));

/** What the demo webhook does through the middle of a run. @type {Record<string, string>} */
const FAULTS = { hang: "fault=hang", brownout: "fault=error&percent=30&latency=150ms", storm: "fault=hang" };
/** What it does throughout a run. @type {Record<string, string>} */
const NATURES = { flood: "latency=1500ms", busy: "latency=75ms&workers=4" };
/** These run at five times the rate. */
const IS_OVERLOAD = ["storm", "flood"].includes(SCENARIO);
const SCENARIOS = ["steady", "spike", "hang", "brownout", "busy", "storm", "flood", "rotation", "drain"];
if (!SCENARIOS.includes(SCENARIO) || !__ENV.TARGET) {
  throw new Error(`set TARGET to the proxy's URL, and SCENARIO to one of: ${SCENARIOS.join(", ")}`);
}

const third = SECONDS / 3;
// An overload sends five reviews at a time. With a VU for each, k6 would use up a small machine.
const atOnce = IS_OVERLOAD ? 5 : 1;
const peak = SCENARIO === "spike" ? 5 * RATE : RATE;
// In an overload or behind a burst, each review waits for seconds.
const callers = Number(__ENV.VUS || Math.ceil(({ busy: 10, storm: 3, flood: 3.5 }[SCENARIO] ?? 1) * RATE));
/** @type {(target: number, seconds: number) => {target: number, duration: string}} */
const stage = (target, seconds) => ({ target, duration: `${Math.round(seconds * 1000)}ms` });
// An overload climbs to its rate first, since k6 falls behind if it makes all its handshakes at once.
const climb = IS_OVERLOAD ? [stage(RATE, third)] : [];
const [faultStart, faultEnd] = IS_OVERLOAD ? [1.5 * third, 3 * third] : [third, 2 * third];

export const options = {
  hosts: __ENV.RESOLVE ? Object.fromEntries([__ENV.RESOLVE.split("=")]) : {},
  summaryTrendStats: ["med", "p(90)", "p(99)", "max"],
  scenarios: {
    // An open model: reviews keep arriving however slow the answers get.
    reviews: {
      executor: "ramping-arrival-rate",
      startRate: climb.length ? 0 : RATE,
      stages: [...climb, stage(RATE, third), stage(peak, 0.2), stage(peak, third), stage(RATE, 0.2), stage(RATE, third)],
      preAllocatedVUs: callers,
      maxVUs: Math.max(callers, Number(__ENV.VUS || 3 * RATE)),
    },
    events: { executor: "shared-iterations", exec: "events", maxDuration: `${SECONDS + 10}s` },
  },
  thresholds: { lost: ["count==0"], late: ["count==0"], wrong: ["count==0"], answered: ["count>0"], settled_time: ["p(90)<300"] },
};

const [lost, late, wrong, answered, fallbacks, shed] = ["lost", "late", "wrong", "answered", "fallbacks", "shed"].map(
  (name) => new Counter(name),
);
const answerTime = new Trend("answer_time", true);
/** Of the reviews that are sent once a hang is 3 s old. */
const settledTime = new Trend("settled_time", true);

/** @returns {number} */
const elapsed = () => (Date.now() - exec.scenario.startTime) / 1000;

/** @returns {void} */
export function setup() {
  if (NATURES[SCENARIO] && __ENV.CONTROL) {
    http.post(`${__ENV.CONTROL}/?${NATURES[SCENARIO]}`);
  }
}

/** @returns {void} */
export function teardown() {
  if (NATURES[SCENARIO] && __ENV.CONTROL) {
    http.post(`${__ENV.CONTROL}/`);
  }
}

/** @returns {Promise<void>} */
export async function events() {
  sleep(faultStart);
  if (FAULTS[SCENARIO] && __ENV.CONTROL) {
    http.post(`${__ENV.CONTROL}/?${FAULTS[SCENARIO]}`);
    sleep(faultEnd - faultStart);
    http.post(`${__ENV.CONTROL}/`);
  } else if (SCENARIO === "busy") {
    await sendAtOnce(200);
  } else if (SCENARIO === "drain" && __ENV.ADMIN) {
    http.post(`${__ENV.ADMIN}/drain`);
  }
}

/**
 * Whether this is the verdict that loadtest/run.py's rules and the demo webhook give.
 * @param {import("./reviews.js").Review} review
 * @param {any} response
 * @param {number} sent
 * @returns {boolean}
 */
function isRight(review, response, sent) {
  if (!response.auditAnnotations?.["failopen-action"]) {
    return response.allowed === !review.denied;
  }
  if (SCENARIO === "flood" || SCENARIO === "brownout") {
    return !response.allowed;
  }
  // Verdicts must be back within 2 s.
  const duringFault = SCENARIO in FAULTS && elapsed() > faultStart - 1 && sent < faultEnd + 2;
  return duringFault && response.allowed === (review.namespace === "shop") && response.warnings[0].startsWith("failopen:");
}

/** @returns {Promise<void>} */
export default function () {
  return sendAtOnce(atOnce);
}

/**
 * @param {number} count
 * @returns {Promise<void>}
 */
async function sendAtOnce(count) {
  // k6 only logs an exception, and an answer that causes one must fail the run.
  const fail = (/** @type {unknown} */ error) => {
    wrong.add(1);
    throw error;
  };
  await Promise.all(Array.from({ length: count }, () => send().catch(fail)));
}

/** @returns {Promise<void>} */
async function send() {
  const review = nextReview();
  const sent = elapsed();
  // As in a cluster, callers hear of a drain some seconds after it starts.
  const target = SCENARIO === "drain" && sent > third + 2 ? __ENV.NEXT_TARGET || __ENV.TARGET : __ENV.TARGET;
  const reply = await http.asyncRequest("POST", `${target}?timeout=${TIMEOUT_SECONDS}s`, review.body, {
    headers: { "Content-Type": "application/json", "User-Agent": "kube-apiserver-admission" },
    timeout: `${TIMEOUT_SECONDS + 1}s`,
  });
  const seconds = elapsed() - sent;
  if (reply.proto === "HTTP/2.0") {
    exec.test.abort("the apiserver speaks HTTP/1.1; set GODEBUG=http2client=0");
  }
  const response = reply.status === 200 && String(reply.body).startsWith("{") ? JSON.parse(String(reply.body)).response : null;
  const fellBack = Boolean(response?.auditAnnotations?.["failopen-action"]);
  // Neither is an outage. The excess of a flood is deferred, and a brown-out's errors are passed on.
  const wasShed = SCENARIO === "flood" ? [503, 504].includes(reply.status) : SCENARIO === "brownout" && reply.status === 500;
  shed.add(Number(wasShed));
  lost.add(Number(!response && !wasShed));
  late.add(Number(Boolean(response) && seconds > TIMEOUT_SECONDS));
  if (response) {
    answered.add(1);
    fallbacks.add(Number(fellBack));
    wrong.add(Number(response.uid !== review.uid || !(__ENV.ANY_VERDICT || isRight(review, response, sent))));
  }
  answerTime.add(seconds * 1000);
  if (FAULTS[SCENARIO] === "fault=hang" && sent > faultStart + 3 && sent < faultEnd) {
    settledTime.add(seconds * 1000);
  }
}
