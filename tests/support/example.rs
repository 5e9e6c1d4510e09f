use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;

/// One of the crate's examples, running as a process of its own. It is killed when dropped.
pub(crate) struct Example {
    process: Child,
    output: BufReader<ChildStdout>,
    pub(crate) address: String,
}

impl Example {
    pub(crate) fn command(name: &str) -> Command {
        let binary =
            std::env::current_exe().unwrap().parent().unwrap().join("../examples").join(name);
        assert!(binary.exists(), "run `cargo build --examples` first, or all of `cargo test`");
        Command::new(binary)
    }

    pub(crate) fn playground(flags: &str) -> Self {
        Self::start(
            Self::command("playground")
                .args(["--listen", "127.0.0.1:0"])
                .args(flags.split_whitespace()),
        )
    }

    pub(crate) fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut example = Self { process, output, address: String::new() };
        example.address = example.next_address();
        example
    }

    pub(crate) fn next_line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line
    }

    pub(crate) fn next_address(&mut self) -> String {
        let line = self.next_line();
        let (_, address) = line.split_once("http://").expect("the example did not start");
        address.split([',', '/', '\n']).next().unwrap().to_owned()
    }

    pub(crate) fn terminate(&self) {
        self.signal("TERM");
    }

    pub(crate) fn signal(&self, signal: &str) {
        let command = format!("kill -{signal} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub(crate) fn wait(&mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    pub(crate) async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        let request =
            headers.iter().fold(Request::get(path), |request, (n, v)| request.header(*n, *v));
        send(&self.address, request.body(String::new()).unwrap()).await
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Reply {
    pub(crate) async fn read<B: http_body::Body<Error: std::fmt::Debug>>(
        response: http::Response<B>,
    ) -> Self {
        let (head, body) = response.into_parts();
        let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, body }
    }

    /// All of the header's lines as one list, which is empty if there are none.
    pub(crate) fn header(&self, name: &str) -> String {
        let lines: Vec<_> =
            self.headers.get_all(name).iter().map(|line| line.to_str().unwrap()).collect();
        lines.join(", ")
    }
}

/// One HTTP/1.1 request, on a connection of its own.
pub(crate) async fn send(address: &str, request: Request<String>) -> Reply {
    let stream = TokioIo::new(tokio::net::TcpStream::connect(address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    Reply::read(sender.send_request(request).await.unwrap()).await
}
