//! `hf:` models, from a server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use crate::cli::tenfuse_with;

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

/// Serves a repository, and reports each path that is asked for.
fn serve() -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (endpoint, (asked, requests)) =
        (format!("http://{}", listener.local_addr().unwrap()), channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap().trim_start_matches("/o/r/resolve/main/");
            let (status, body, missing) = match path {
                "onnx/my%20model.onnx" => (200, model(), 0),
                "onnx/w.bin" => (200, 2.5f32.to_le_bytes().into(), 0),
                "cut.onnx" => (200, model(), 10),
                _ => (404, Vec::new(), 0),
            };
            asked.send(path.to_string()).unwrap();
            let length = body.len() + missing;
            write!(
                stream,
                "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
            )
            .unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    (endpoint, requests)
}

#[test]
fn a_model_and_its_data_are_fetched_once_and_failures_are_not_kept() {
    let ((endpoint, requests), folder) = (serve(), tempfile::tempdir().unwrap());
    let run = |cache: &str, model: &str| {
        let variables = [
            ("HF_ENDPOINT", &*endpoint),
            ("TENFUSE_CACHE", cache),
            ("NO_PROXY", "127.0.0.1"),
            ("HF_TOKEN", "test"),
        ];
        let ran = tenfuse_with(folder.path(), &variables, &["run", model]);
        (ran.out + &ran.err, requests.try_iter().count())
    };
    let (model, printed) = ("hf:o/r/onnx/my model.onnx", "w: f32[1] [2.5]\n".to_string());
    assert_eq!(run("cache", model), (printed.clone(), 2));
    assert_eq!(run("cache", model), (printed.clone(), 0));
    assert_eq!(run("off", model), (printed, 2));
    for (model, words, asked) in [
        ("hf:o/r/absent.onnx", "downloading hf:o/r/absent.onnx: not found", 1),
        ("hf:o/r/cut.onnx", "downloading hf:o/r/cut.onnx", 1),
        ("hf:o/r/cut.onnx", "downloading hf:o/r/cut.onnx", 1),
        ("hf:o/r/../x.onnx", "not of the form", 0),
    ] {
        let (message, requests) = run("cache", model);
        assert!(message.contains(words) && requests == asked, "{message}");
    }
}
