//! `docs/tutorial.md`, run from the page itself.

use regex::Regex;

use crate::support::*;

/// The cluster cannot pull an image, and has these instead.
const IMAGES: [(&str, &str); 3] = [
    ("registry.example.com/failopen:0.1.0", "failopen:local"),
    ("openpolicyagent/opa:1.17.0", "opa:local"),
    ("busybox:1.37", "busybox:local"),
];

fn with_local_images(path: &str) -> String {
    IMAGES.iter().fold(read(path), |text, (public, local)| text.replace(public, local))
}

/// Whether each line of `shown` is a line of `output`, with `…` standing for any text.
fn shows(output: &str, shown: &str) -> bool {
    shown.lines().all(|line| {
        let pattern = regex::escape(line).replace('…', ".*");
        Regex::new(&format!("(?m)^{pattern}$")).unwrap().is_match(output)
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn each_command_works_and_prints_what_the_page_shows() {
    let folder = tempfile::tempdir().unwrap();
    let set_up = format!(
        "cd '{}'; mkdir -p bin deploy/tutorial; ln -s '{}' bin/failopen; ln -s '{}' deploy; cat >deploy/tutorial/opa.yaml",
        folder.path().display(),
        binary().display(),
        project("deploy/example"),
    );
    run("sh", &["-ec", &set_up], &with_local_images("deploy/tutorial/opa.yaml")).ok();

    let page = with_local_images("docs/tutorial.md");
    let steps = Regex::new("(?s)```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?").unwrap();
    let steps: Vec<_> = steps.captures_iter(&page).collect();
    assert!(steps.len() > 10);
    let must_fail = Regex::new("(?m)^(.*?) +# (?:refused|exits 1)$").unwrap();
    let shell = format!(
        "set -euo pipefail; exec 2>&1; cd '{}'; PATH=$PWD/bin:$PATH; {}",
        folder.path().display(),
        &steps[0][1]
    );
    for step in &steps[1..] {
        let (commands, shown) = (&step[1], step.get(2).map_or("", |it| it.as_str()));
        let script = shell.clone() + &must_fail.replace_all(commands, "if $1; then exit 1; fi");
        // The page says to repeat these until they show what it does.
        let may_repeat =
            ["failopen status", "failopen doctor"].iter().any(|it| commands.starts_with(it));
        let start = Instant::now();
        loop {
            // A reader takes longer than this, and kube-proxy up to a second to follow a change.
            sleep(ms(2000)).await;
            let Ran { code, out, .. } = run("timeout", &["180", "bash", "-c", &script], "");
            if code == Some(0) && shows(&out, shown) {
                println!("$ {commands}{out}");
                break;
            }
            assert!(
                may_repeat && start.elapsed() < ms(120_000),
                "$ {commands}{out}\nexpected:\n{shown}"
            );
        }
    }
}

#[test]
fn the_command_works_as_a_kubectl_plugin() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(binary(), folder.path().join("kubectl-failopen")).unwrap();
    let script =
        format!("PATH='{}':$PATH kubectl failopen status nowhere/none", folder.path().display());
    run("sh", &["-c", &script], "").fails_with("nowhere/none");
}
