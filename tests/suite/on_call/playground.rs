use serde_json::{Value, json};
use tower_quota::Key;

use crate::sockets::grpc_check;
use crate::support::{Example, until};

#[tokio::test]
async fn the_playground_names_who_is_refused_and_follows_its_file_but_not_into_a_bad_one() {
    let directory = tempfile::tempdir().unwrap();
    let (file, log) = (directory.path().join("settings.json"), directory.path().join("log"));
    std::fs::write(&file, "\u{feff}{\"q0\": {\"quota\": \"2/Day\"}}\r\n").unwrap();
    let mut command = Example::command("playground");
    command.args(
        "--listen 127.0.0.1:0 --quota 1/day --key header:x-tenant --top --settings".split(' '),
    );
    let playground =
        Example::start(command.arg(&file).stderr(std::fs::File::create(&log).unwrap()));

    let ask = async || playground.get("/", &[("x-tenant", "a \"<b>")]).await;
    for status in [200, 200, 429, 429] {
        assert_eq!(ask().await.status, status);
    }
    for _ in 0..3 {
        grpc_check(&playground.address, "", "").await;
    }
    let top: Value = serde_json::from_str(&playground.get("/top", &[]).await.body).unwrap();
    let (key, id) =
        ("header:x-tenant:a%20%22%3Cb%3E", Key::header("x-tenant", "a \"<b>").id().to_string());
    assert_eq!(top[0], json!({"limit": "q0", "key": key, "id": id, "refused": 2}));
    assert_eq!(
        (&top[1]["key"], &top[1]["refused"], &top[2]),
        (&json!("missing"), &json!(1), &Value::Null)
    );

    let raised = json!({"q0": {"overrides": [{"key": key, "quota": "900/day"}]}}).to_string();
    let utf_16: Vec<_> =
        format!("\u{feff}{raised}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(&file, utf_16).unwrap();
    until("the override holds", async || ask().await.status == 200).await;

    std::fs::write(&file, r#"{"q0": {"mode": "of"}}"#).unwrap();
    until("the mistake is logged", async || {
        std::fs::read_to_string(&log).unwrap().contains(r#""q0".mode"#)
    })
    .await;
    assert_eq!(ask().await.header("x-ratelimit-limit"), "900");

    let restarted = command.stderr(std::process::Stdio::piped()).output().unwrap();
    assert!(
        !restarted.status.success()
            && String::from_utf8_lossy(&restarted.stderr).contains("settings.json: in")
    );
}

#[tokio::test]
async fn without_its_flag_top_is_a_path_like_any_other() {
    let playground = Example::playground("--quota 1/day");
    assert_eq!(playground.get("/top", &[]).await.body, "ok");
    assert_eq!(playground.get("/top", &[]).await.status, 429);
}
