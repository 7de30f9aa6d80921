//! Long chains of nodes, on a stack that has no room for a frame for each.

use tenfuse::{CompileOptions, Tensor};

use crate::{cpu, graph};

const LINKS: usize = 1200;
const STACK: usize = 256 << 10;

/// Takes a chain through its whole life. Each link leads from `%in` to `%out`, and has values that
/// end in `@` for its own.
fn survives(link: &str, functions: &str) {
    let links = (0..LINKS).map(|at| {
        let link = link.replace("%in", &format!("%v{at}")).replace('@', &at.to_string());
        link.replace("%out", &format!("%v{}", at + 1)) + "\n"
    });
    let links: String = links.collect();
    let text = format!("%v0 = input : f32[6, 35]\n{links}output y = %v{LINKS}\n{functions}");
    let life = move || {
        let printed = tenfuse::grad(&graph(&text), "y", &["v0"]).unwrap().to_string();
        let parsed = graph(printed.split_once('\n').unwrap().1);
        let saved = tenfuse::load_bytes(tenfuse::save_to_bytes(&parsed).unwrap()).unwrap();
        let x = Tensor::new(&[6, 35], (0..210).map(|x| x as f32).collect()).unwrap();
        let [got, wanted] = [cpu(), CompileOptions::new().target("interp")].map(|options| {
            tenfuse::compile(&saved, &options).unwrap().run(&[("v0", x.clone())]).unwrap()
        });
        assert!(got.iter().eq(wanted.iter()));
    };
    std::thread::Builder::new().stack_size(STACK).spawn(life).unwrap().join().unwrap();
}

#[test]
fn elementwise_nodes() {
    survives("%a@ = neg %in\n%out = add %a@, 1", "");
}

#[test]
fn views_alone() {
    survives("%out = slice %in, len=[6, 35], start=[5, 34], step=[-1, -1]", "");
}

#[test]
fn pads() {
    survives("%a@ = pad %in, 0, before=[0, 1]\n%out = slice %a@, len=[6, 35], start=[0, 1]", "");
}

#[test]
fn calls() {
    let negate = "function negate\n%x = input : f32[6, 35]\n%y = neg %x\noutput %y";
    survives("%c@ = call %in, negate : f32[6, 35]\n%out = result %c@, 0", negate);
}
