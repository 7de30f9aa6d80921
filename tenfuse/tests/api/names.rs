//! Whatever a model calls its parts stays mere text in everything that tenfuse writes.

use std::fs;

use serde_json::Value;
use tenfuse::files::{read_tensors, write_tensors};
use tenfuse::{CompileOptions, Graph, ObjectOptions, Tensor};

use crate::cli::tenfuse;
use crate::{cpu, graph};

/// Each thing that ends a string, a comment, a cell or a line is followed by `LOOSE`.
const AWKWARD: &str = "=1,\"\nLOOSE\rLOOSE\u{1b}[2J*/ é\u{2028}'&amp;../??/\\";

const SHOWN: &str = r#"=1,"\nLOOSE\rLOOSE\u{1b}[2J*/ é\u{2028}'&amp;../??/\"#;

#[track_caller]
fn assert_is_plain(text: &str) {
    let acts = |c: char| c.is_control() && c != '\n' || c == '\u{2028}';
    assert!(!text.contains(acts) && !text.contains("\nLOOSE"), "{text:?}");
}

/// A model whose input, output, sizes, weight, nodes and function all have names that end so.
fn named(end: &str) -> Graph {
    let name = |start: &str| format!("{:?}", format!("{start}{end}"));
    let [x, y, n, m, w, f, k] = ["x", "y", "n", "m", "w", "f", ""].map(name);
    graph(&format!(
        "%{x} = input : f32[{n}, 20]
         %{w} = weight uniform(1, 0, 1) : f32[20]
         %{k} = mul %{x}, %{w}
         %len = sizes [{n}]
         %measured = measure %len, [{m}]
         %call = call %{k}, {f} : f32[{n}, 20]
         %y = result %call, 0
         output {y} = %y
         function {f}
         %a = input : f32[{n}, 20]
         source {k} = {k}
         %{k} = neg %a
         output %{k}"
    ))
}

fn inputs(end: &str) -> [(String, Tensor); 1] {
    [(format!("x{end}"), Tensor::new(&[1, 20], vec![1.0f32; 20]).unwrap())]
}

#[test]
fn names_add_no_line_to_any_listing_and_stay_out_of_code() {
    let cuda = CompileOptions::new().target("cuda").arch("sm_90");
    for stage in ["graph", "optimized", "fused", "dot", "kernels", "bytecode", "clif", "cuda"] {
        let options = if stage == "cuda" { cuda.clone() } else { cpu() };
        let [plain, awkward] = ["plain".into(), format!("\0{AWKWARD}")]
            .map(|end: String| tenfuse::emit(&named(&end), stage, &options).unwrap());
        assert_eq!(awkward.lines().count(), plain.lines().count(), "{awkward}");
        assert!(!awkward.contains(|c: char| c.is_control() && c != '\n'), "{awkward:?}");
        match stage {
            "clif" | "cuda" => assert_eq!(awkward, plain),
            "dot" => assert!(
                awkward.contains(r#"=1,\" LOOSE LOOSE [2J*/ é"#)
                    && awkward.contains(r#"&amp;amp;../??/\\";"#)
            ),
            _ => {}
        }
    }
}

#[test]
fn names_stay_in_the_comments_of_a_header() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, awkward] = ["plain", AWKWARD].map(|end| {
        tenfuse::write_object(&named(end), folder.path().join("m.o"), &ObjectOptions::new())
            .unwrap();
        let header = fs::read_to_string(folder.path().join("m.h")).unwrap();
        assert!(header.is_ascii() && !header.contains(['\r', '\u{1b}']), "{header}");
        assert!(!header.contains("\\\n") && !header.contains("??/\n"), "{header}");
        header.lines().filter(|line| !line.starts_with("//")).collect::<String>()
    });
    assert_eq!(awkward, plain);
}

#[test]
fn names_survive_profiles() {
    let end = format!("{AWKWARD}\0");
    let profile = tenfuse::compile(&named(&end), &cpu()).unwrap().profile(&inputs(&end)).unwrap();
    for (json, list, nodes) in [
        (profile.to_json(), "rows", "/nodes/0"),
        (profile.to_trace(), "traceEvents", "/args/nodes/0"),
    ] {
        let json: Value = serde_json::from_str(&json).unwrap();
        let mut rows = json[list].as_array().unwrap().iter();
        assert!(rows.any(|row| row.pointer(nodes).is_some_and(|node| *node == end)), "{json}");
    }
    let (csv, cell) = (profile.to_csv(), format!(",\"'{}\\0\",", SHOWN.replace('"', "\"\"")));
    assert!(csv.contains(&cell) && profile.to_string().contains(SHOWN), "{csv:?}");
    for text in [csv, profile.to_string()] {
        assert_is_plain(&text);
    }
}

#[test]
fn errors_escape_names() {
    let module = tenfuse::compile(&named(AWKWARD), &cpu()).unwrap();
    let mistyped = [(format!("x{AWKWARD}"), Tensor::new(&[1], vec![1u8]).unwrap())];
    let text = format!("tfir 1\n# \u{9b}\n%y = neg %{AWKWARD:?} # \u{1b}[2J\u{9b}");
    for (error, lines) in [
        (module.run(&mistyped).unwrap_err(), 1),
        (tenfuse::load(AWKWARD).unwrap_err(), 1),
        (tenfuse_ir::text::parse(&text, AWKWARD, &mut |_| None).unwrap_err(), 5),
    ] {
        let message = error.to_string();
        assert!(message.contains(SHOWN) && message.lines().count() == lines, "{message}");
        assert_is_plain(&message);
    }
}

#[test]
fn names_survive_saving_and_do_not_reach_the_terminal() {
    let (folder, end) = (tempfile::tempdir().unwrap(), format!("{AWKWARD}\0"));
    let run = |graph: &Graph| {
        let outputs = tenfuse::compile(graph, &cpu()).unwrap().run(&inputs(&end)).unwrap();
        outputs.get(&format!("y{end}")).unwrap().clone()
    };
    let original = named(&end);
    for name in ["un modèle.TFIR", "un modèle.TFX"] {
        let path = folder.path().join(name);
        tenfuse::save(&original, &path).unwrap();
        let opened = tenfuse::load(&path).unwrap();
        assert_eq!((opened.to_string(), run(&opened)), (original.to_string(), run(&original)));
        for command in ["inspect", "run", "check"] {
            let ran = tenfuse(&[command, path.to_str().unwrap()]);
            let shown = ran.out + &ran.err;
            assert_eq!(ran.status, 0, "{shown}");
            assert_is_plain(&shown);
        }
        let failed = tenfuse(&["run", path.to_str().unwrap(), "--dim", "absent=1"]);
        assert_eq!(failed.status, 1);
        assert_is_plain(&failed.err);
    }
}

#[test]
fn a_weight_cannot_take_the_place_of_another_in_the_file_of_weights() {
    let folder = tempfile::tempdir().unwrap();
    let original = graph(
        r#"%"f::w" = weight 1 : f32[20]
           %__metadata__ = weight 2 : f32[20]
           output y = %__metadata__
           function f
           %w = weight 3 : f32[20]
           %"g::w" = weight 4 : f32[20]
           function "f::g"
           %w = weight 5 : f32[20]"#,
    );
    tenfuse::save(&original, folder.path().join("m.tfir")).unwrap();
    let opened = tenfuse::load(folder.path().join("m.tfir")).unwrap();
    let tensors = tenfuse_ir::text::external_tensors;
    assert_eq!(
        (tensors(&opened), opened.weights().unwrap()),
        (tensors(&original), original.weights().unwrap())
    );
}

#[test]
fn a_tensor_file_keeps_a_name_or_refuses_it() {
    let (folder, tensor) = (tempfile::tempdir().unwrap(), Tensor::new(&[1], vec![1u8]).unwrap());
    let long = "x".repeat(1 << 16);
    for (file, refused) in [("a.npz", vec!["a\0b", &long]), ("a.safetensors", vec!["__metadata__"])]
    {
        let path = folder.path().join(file);
        for name in [AWKWARD, "", "/a/", "../a", "a.npy", "a\0b", &long, "__metadata__"] {
            let written = write_tensors(&path, [(name, &tensor)]);
            match refused.contains(&name) {
                true => assert!(written.unwrap_err().to_string().contains("; use .")),
                false => assert_eq!(read_tensors(&path).unwrap(), [(name.into(), tensor.clone())]),
            }
        }
        let twice = write_tensors(&path, [("a", &tensor), ("a", &tensor)]).unwrap_err();
        assert!(twice.to_string().contains("two tensors are 'a'"));
    }
}

#[test]
fn no_member_of_an_archive_unpacks_outside_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.npz");
    let cases = [
        ("/layer/é_0", "%2Flayer%2Fé_0.npy"),
        ("../a", "..%2Fa.npy"),
        ("a/../../50%", "a%2F..%2F..%2F50%25.npy"),
        ("..\\a", "..%5Ca.npy"),
        ("C:\\a", "C:%5Ca.npy"),
        ("/a", "%2Fa_.npy"),
        ("%2Fa", "%2Fa.npy"),
        ("a/b..c/x:0", "a/b..c/x:0.npy"),
        ("..", "...npy"),
    ];
    let tensors = cases.iter().zip(0u8..);
    let tensors: Vec<_> = tensors
        .map(|((name, _), n)| (name.to_string(), Tensor::new(&[1], vec![n]).unwrap()))
        .collect();
    write_tensors(&path, tensors.iter().map(|(name, tensor)| (&**name, tensor))).unwrap();
    assert_eq!(read_tensors(&path).unwrap(), tensors);
    let mut archive = zip::ZipArchive::new(fs::File::open(&path).unwrap()).unwrap();
    for (position, (_, member)) in cases.into_iter().enumerate() {
        assert_eq!(archive.by_index(position).unwrap().name().unwrap(), member);
    }
}
