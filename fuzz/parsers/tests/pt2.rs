//! That the seeds of the `pt2` target reach the importer, and a short run of it without libFuzzer.

use tenfuse_fuzz_parsers::seeds::longest;
use tenfuse_fuzz_parsers::{archive, aten, mutate, parser};

fn entries() -> Vec<u8> {
    archive::split(include_bytes!("../../../tenfuse/tests/models/exported.pt2")).unwrap()
}

#[test]
fn every_graph_is_imported() {
    let faults = (1..).zip(aten::graphs()).filter_map(|(line, graph)| {
        match tenfuse_torch::from_graph(&graph, Vec::new()).map(|graph| graph.map(drop)) {
            Ok(Ok(())) => {
                (graph.len() > longest("pt2")).then(|| format!("line {line} is too long"))
            }
            refusal => Some(format!("line {line}: {refusal:?}")),
        }
    });
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "in aten.txt:\n{}", faults.join("\n"));
}

#[test]
fn a_change_to_an_entry_reaches_the_importer() {
    let entries = entries();
    assert!(
        entries.len() <= longest("pt2"),
        "the fuzzer would not be given {} bytes",
        entries.len()
    );
    tenfuse_torch::from_archive(archive::seal(&entries).into()).unwrap();
    let (mut changed, name) = (entries, b"ops.aten.");
    let at = changed.windows(name.len()).position(|bytes| bytes == name).unwrap();
    changed[at + name.len()] = b'?';
    let error = tenfuse_torch::from_archive(archive::seal(&changed).into()).unwrap_err();
    assert!(error.to_string().contains("unsupported operators: aten.?"), "{error}");
}

/// `TENFUSE_TEST_ROUNDS` makes it longer.
#[test]
fn changed_seeds_are_imported_or_refused() {
    let rounds = std::env::var("TENFUSE_TEST_ROUNDS").map_or(2, |count| count.parse().unwrap());
    let graphs = aten::graphs().chain(aten::symbolic_graphs()).map(String::into_bytes);
    let seeds = Vec::from_iter(graphs.chain(vec![entries(); 50]));
    let (pt2, mut failed) = (parser("pt2").unwrap(), Vec::new());
    for (number, seed) in (0_u32..).zip(seeds.iter().cycle().take(rounds * seeds.len())) {
        let change =
            |input: Vec<u8>, turn| mutate::json(&input, 3 * number + turn).unwrap_or(input);
        let input = (0..=number % 3).fold(seed.clone(), change);
        if std::panic::catch_unwind(|| pt2(&input)).is_err() {
            failed.push(String::from_utf8_lossy(&input).into_owned());
        }
    }
    assert!(failed.is_empty(), "these inputs caused a panic:\n{}", failed.join("\n"));
}
