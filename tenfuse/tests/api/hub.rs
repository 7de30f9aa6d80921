//! `hf:` models, from a server on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use tempfile::TempDir;

const MODEL: &str = "hf:o/r/onnx/my model.onnx";
/// The commits of `main` and of the tag `v1`, whose weights are 2.5 and 1.5.
const MAIN: &str = "2222222222222222222222222222222222222222";
const V1: &str = "1111111111111111111111111111111111111111";
const PRINTED: &str = "w: f32[1] [2.5]\n";

/// A length-delimited protobuf field.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[number << 3 | 2, u8::try_from(body.len()).ok().filter(|&n| n < 128).unwrap()], &body[..]]
        .concat()
}

/// An ONNX model whose output is one float from the file `w.bin`.
fn model() -> Vec<u8> {
    let location = field(13, &[&field(1, &[b"location"]), &field(2, &[b"w.bin"])]);
    let weight = field(5, &[&[1 << 3, 1, 2 << 3, 1, 14 << 3, 1], &field(8, &[b"w"]), &location]);
    let graph = field(7, &[&weight, &field(12, &[&field(1, &[b"w"])])]);
    [&[1 << 3, 8][..], &graph, &field(8, &[&[2 << 3, 17]])].concat()
}

#[derive(Clone, Debug)]
struct Request {
    is_head: bool,
    path: String,
    token: Option<String>,
}

#[derive(Default)]
struct Reply {
    /// With none, nothing is sent.
    status: Option<u16>,
    headers: String,
    body: Vec<u8>,
    /// The bytes that are promised and not sent.
    missing: usize,
    /// Whether the connection then stays open until the client gives up.
    stalls: bool,
}

fn status(status: u16) -> Reply {
    Reply { status: Some(status), ..Reply::default() }
}

fn login_page() -> Reply {
    Reply { body: b"<html>Log in".into(), ..status(200) }
}

fn redirect(to: &str) -> Reply {
    Reply { headers: format!("Location: {to}\r\n"), ..status(307) }
}

/// What a healthy hub answers.
fn healthy(request: &Request) -> Reply {
    let (revision, file) = request.path.split_once("/resolve/").unwrap().1.split_once('/').unwrap();
    let (commit, weight) = match revision {
        "main" | MAIN => (MAIN, 2.5f32),
        "v1" | V1 => (V1, 1.5),
        _ => return status(404),
    };
    let (etag, body) = match file {
        "onnx/my%20model.onnx" => ("model", model()),
        "onnx/w.bin" => (commit, weight.to_le_bytes().into()),
        _ => return status(404),
    };
    Reply {
        headers: format!("X-Repo-Commit: {commit}\r\nETag: \"{etag}\"\r\n"),
        body,
        ..status(200)
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let token = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "));
    let path = head.first()?.split(' ').nth(1)?.into();
    Some(Request { is_head: head[0].starts_with("HEAD"), path, token: token.map(Into::into) })
}

struct Server {
    endpoint: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    fn new(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read_request(&stream) else { continue };
                log.lock().unwrap().push(request.clone());
                let Reply { status, headers, body, missing, stalls } = answer(&request);
                if let Some(status) = status {
                    let length = body.len() + missing;
                    let headers = format!("{headers}Content-Length: {length}\r\nConnection: close");
                    let _ = write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n");
                    let _ = stream.write_all(if request.is_head { &[] } else { &body });
                }
                if stalls {
                    let _ = stream.read(&mut [0]);
                }
            }
        });
        Self { endpoint, requests }
    }

    /// The requests since the last call.
    fn asked(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn downloads(&self) -> Vec<String> {
        self.asked().into_iter().filter(|x| !x.is_head).map(|request| request.path).collect()
    }

    /// What `run` prints, with nothing from the environment of the tests.
    fn run(&self, home: &TempDir, variables: &[(&str, &str)], arguments: &[&str]) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tenfuse"));
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", home.path());
        command.envs(variables.iter().copied()).args(["run", "--target", "cpu"]).args(arguments);
        let done = command.output().unwrap();
        assert_eq!(done.status.code(), Some(done.stdout.is_empty().into()), "{done:?}");
        String::from_utf8([done.stdout, done.stderr].concat()).unwrap()
    }
}

fn home() -> TempDir {
    tempfile::tempdir().unwrap()
}

#[test]
fn a_model_and_its_data_are_fetched_once_from_one_commit_into_the_standard_cache() {
    let (server, home) = (Server::new(healthy), home());
    assert_eq!(server.run(&home, &[], &[MODEL]), PRINTED);
    let data = format!("/o/r/resolve/{MAIN}/onnx/w.bin");
    assert_eq!(server.downloads(), ["/o/r/resolve/main/onnx/my%20model.onnx", &data]);
    let cached = home.path().join(format!("hub/models--o--r/snapshots/{MAIN}/onnx/w.bin"));
    assert_eq!(fs::read(cached).unwrap(), 2.5f32.to_le_bytes());
    assert_eq!(server.run(&home, &[], &[MODEL]), PRINTED);
    assert!(server.downloads().is_empty());
}

#[test]
fn a_revision_is_a_tag_or_a_commit() {
    let (server, home) = (Server::new(healthy), home());
    for (revision, printed) in [("v1", "w: f32[1] [1.5]\n"), (MAIN, PRINTED)] {
        assert_eq!(server.run(&home, &[], &[MODEL, "--revision", revision]), printed);
    }
    for (arguments, words) in [
        (&[MODEL, "--revision", "v2"][..], "model.onnx at v2: Entry not found"),
        (&[MODEL, "--revision", "../v1"], "is not a branch"),
        (&["hf:o/r/absent.onnx"], "downloading hf:o/r/absent.onnx at main: Entry not found"),
        (&["hf:o/r/../x.onnx"], "not of the form"),
        (&["hf:o/r"], "not of the form"),
        (&["m.onnx", "--revision", "v1"], "a revision is only for hf: models"),
    ] {
        let message = server.run(&home, &[], arguments);
        assert!(message.contains(words), "{message}");
    }
}

#[cfg(unix)]
#[test]
fn what_another_program_has_downloaded_opens_offline() {
    use std::os::unix::fs::symlink;
    let (server, home) = (Server::new(healthy), home());
    let offline = [("HF_HUB_OFFLINE", "1")];
    assert!(server.run(&home, &offline, &[MODEL]).contains("unset HF_HUB_OFFLINE"));
    let at = |path: String| {
        let path = home.path().join("hub").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    fs::write(at("models--o--r/refs/main".into()), MAIN).unwrap();
    let files = [("my model.onnx", "ab", model()), ("w.bin", "cd", 2.5f32.to_le_bytes().into())];
    for (name, pair, bytes) in files {
        let shared = at(format!("blobs/{pair}/{}", pair.repeat(32)));
        let own = at(format!("models--o--r/blobs/{pair}"));
        fs::write(&shared, bytes).unwrap();
        symlink(shared, &own).unwrap();
        symlink(own, at(format!("models--o--r/snapshots/{MAIN}/onnx/{name}"))).unwrap();
    }
    assert_eq!(server.run(&home, &offline, &[MODEL]), PRINTED);
    assert!(server.asked().is_empty());
}

#[test]
fn a_failure_is_named_and_not_kept() {
    type Fault = fn(&Request) -> Reply;
    let faults: [(Fault, &str, &str); 8] = [
        (|x| if x.is_head { healthy(x) } else { login_page() }, "600", "a login page"),
        (|x| if x.is_head { healthy(x) } else { status(403) }, "600", "0 bytes in place of"),
        (|_| login_page(), "600", "a login page"),
        (|_| status(401), "600", "set HF_TOKEN"),
        (|_| status(403), "600", "Forbidden"),
        (|request| Reply { missing: 9, ..healthy(request) }, "600", "end of file"),
        (|_| Reply { stalls: true, ..Reply::default() }, "1", "timed out"),
        (|x| Reply { missing: 9, stalls: !x.is_head, ..healthy(x) }, "1", "timed out"),
    ];
    for (fault, seconds, words) in faults {
        let home = home();
        let limit = [("HF_HUB_DOWNLOAD_TIMEOUT", seconds)];
        let message = Server::new(fault).run(&home, &limit, &[MODEL]);
        assert!(message.contains(MODEL) && message.contains(words), "{message}");
        assert_eq!(Server::new(healthy).run(&home, &[], &[MODEL]), PRINTED);
    }
}

#[test]
fn the_cached_copy_serves_behind_a_login_page_or_a_silent_server() {
    let (home, limit) = (home(), [("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
    assert_eq!(Server::new(healthy).run(&home, &[], &[MODEL]), PRINTED);
    assert_eq!(Server::new(|_| login_page()).run(&home, &[], &[MODEL]), PRINTED);
    let silent = Server::new(|_| Reply { stalls: true, ..Reply::default() });
    assert_eq!(silent.run(&home, &limit, &[MODEL]), PRINTED);
}

#[test]
fn a_request_is_tried_again() {
    let mut is_busy = false;
    let server = Server::new(move |request| {
        is_busy = !is_busy;
        if is_busy { status(503) } else { healthy(request) }
    });
    assert_eq!(server.run(&home(), &[], &[MODEL]), PRINTED);
}

#[test]
fn the_token_follows_a_redirect_to_the_same_server_only() {
    let storage = Server::new(healthy);
    let elsewhere = storage.endpoint.clone();
    let server = Server::new(move |request| match request.path.strip_prefix("/o/r/") {
        Some(rest) => redirect(&format!("/o/renamed/{rest}")),
        None if request.is_head => healthy(request),
        None => redirect(&format!("{elsewhere}{}", request.path)),
    });
    for (variables, token) in [(&[][..], "stored"), (&[("HF_TOKEN", "given")], "given")] {
        let home = home();
        fs::write(home.path().join("token"), "stored\n").unwrap();
        assert_eq!(server.run(&home, variables, &[MODEL]), PRINTED);
        let tokens = |of: &Server| of.asked().into_iter().map(|x| x.token).collect::<Vec<_>>();
        assert_eq!(tokens(&server), vec![Some(token.to_string()); 8]);
        assert_eq!(tokens(&storage), [None, None]);
    }
}
