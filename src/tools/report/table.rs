//! A report, laid out for people.

use jiff::Timestamp;

use super::coverage::Coverage;
use super::tally::{Counts, Object, Report};
use crate::text::{self, counted, table};

const MAX_COUNTS: usize = 8;
const MAX_ROWS: usize = 20;

pub(crate) fn render(report: &Report) -> String {
    let totals = &report.totals;
    let mut parts = vec![match totals.admitted {
        0 if report.records + report.audit_events == 0 => format!(
            "No record of failopen's is among these {}. Is this its container's log, or an audit log?",
            counted(report.lines, "line")
        ),
        0 => format!(
            "Nothing was admitted unchecked in {}, but that holds only for the time below.",
            counted(report.lines, "line")
        ),
        admitted => format!(
            "Admitted without the webhook: {admitted}. Later denied: {}. Missed a mutation: {}. Never rechecked: {}. Later allowed: {}.",
            totals.denied, totals.mutated, totals.never_rechecked, totals.later_allowed
        ),
    }];
    if totals.lost_records > 0 {
        let lost = counted(totals.lost_records, "record");
        parts.push(format!("INCOMPLETE: {lost} dropped by the proxy, cut off, or not in JSON. More may have got in."));
    }
    if totals.rejected_later > 0 {
        parts.push(format!(
            "Left out: {} that the apiserver went on to reject.",
            counted(totals.rejected_later, "write")
        ));
    }
    parts.extend(coverage(&report.coverage));
    if !report.outages.is_empty() {
        let rows = report.outages.iter().map(|window| {
            vec![
                format!("{:.0}", window.start),
                format!("{:.0}", window.end),
                window.failures.to_string(),
                window.admitted.to_string(),
            ]
        });
        parts.push(format!("Outages{}", table(&["FROM", "TO", "FAILED CALLS", "ADMITTED"], rows)));
    }
    let counts = [
        ("action", &report.by_action),
        ("rule", &report.by_rule),
        ("cause", &report.by_cause),
        ("namespace", &report.by_namespace),
        ("user", &report.by_user),
        ("shadow", &report.shadows),
    ];
    let counts: Vec<_> = counts
        .iter()
        .filter(|(_, counts)| !counts.0.is_empty())
        .map(|(by, counts)| format!("  {by:10} {}", largest(counts)))
        .collect();
    if !counts.is_empty() {
        let without = if totals.dry_runs > 0 {
            format!(", without {}", counted(totals.dry_runs, "dry run"))
        } else {
            String::new()
        };
        parts.push(format!("Counts{without}\n{}", counts.join("\n")));
    }
    for (title, total, objects) in [
        ("Later denied", totals.denied, &report.denied),
        ("Missed a mutation", totals.mutated, &report.mutated),
        ("Never rechecked", totals.never_rechecked, &report.never_rechecked),
        (
            "Left to failurePolicy, so admitted if it is Ignore",
            totals.left_to_failure_policy,
            &report.left_to_failure_policy,
        ),
        ("Denial waived", totals.waived, &report.waived),
        ("Patch held back", totals.protected, &report.protected),
    ] {
        if total > 0 {
            let header = ["TIME", "OPERATION", "RESOURCE", "NAMESPACE", "NAME", "USER", "MESSAGE"];
            let more = total - objects.len() as u64;
            let more =
                if more > 0 { format!("\n  and {more} more (see --limit)") } else { String::new() };
            parts.push(format!(
                "{title} ({total}){}{more}",
                table(&header, objects.iter().map(row))
            ));
        }
    }
    parts.join("\n\n")
}

fn coverage(Coverage { from, to, sources, gaps }: &Coverage) -> Vec<String> {
    let time = |time: Option<Timestamp>| time.map_or("?".into(), |time| format!("{time:.0}"));
    let mut parts = Vec::new();
    if !sources.is_empty() {
        let rows = sources.iter().map(|it| {
            vec![time(Some(it.from)), time(Some(it.to)), format!("{} {}", it.kind, it.name)]
        });
        let limit = match sources.iter().any(|source| source.kind == "audit") {
            true => "An audit log has only the writes that its policy and its export select.",
            false => {
                "These logs do not cover an outage before that, or any other pod, such as one that was deleted.\nFor those, give an audit log, or run `failopen recheck`."
            }
        };
        parts.push(format!(
            "Covers {} to {}{}\n{limit}",
            time(*from),
            time(*to),
            first_rows(&["FROM", "TO", "LOG"], rows)
        ));
    }
    if !gaps.is_empty() {
        let rows = gaps.iter().map(|gap| vec![time(gap.from), time(gap.to), gap.what.clone()]);
        parts.push(format!(
            "Gaps, in which more may have got in{}",
            first_rows(&["FROM", "TO", "WHAT"], rows)
        ));
    }
    parts
}

fn first_rows(header: &[&str], rows: impl ExactSizeIterator<Item = Vec<String>>) -> String {
    let more = rows.len().saturating_sub(MAX_ROWS);
    let more =
        if more > 0 { format!("\n  and {more} more (see --output json)") } else { String::new() };
    table(header, rows.take(MAX_ROWS)) + &more
}

fn row(object: &Object) -> Vec<String> {
    let name = if object.name.is_empty() {
        format!("{}*", object.generate_name)
    } else {
        object.name.clone()
    };
    let time = object.time.map(|time| format!("{time:.0}")).unwrap_or_default();
    let Object { operation, resource, namespace, user, message, .. } = object;
    vec![
        time,
        operation.clone(),
        resource.clone(),
        namespace.clone(),
        name,
        user.clone(),
        message.clone().unwrap_or_default(),
    ]
}

fn largest(counts: &Counts) -> String {
    let mut all: Vec<_> = counts.0.iter().collect();
    all.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let mut shown: Vec<_> = all
        .iter()
        .take(MAX_COUNTS)
        .map(|(key, count)| format!("{} {count}", text::inert(key)))
        .collect();
    shown.extend((all.len() > MAX_COUNTS).then(|| format!("and {} more", all.len() - MAX_COUNTS)));
    shown.join(", ")
}
