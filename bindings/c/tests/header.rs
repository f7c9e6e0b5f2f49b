//! The committed header is the one that the sources give.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let (bindings, path) = (builder.generate().unwrap(), root.join("include/burst.h"));
    if std::env::var_os("BURST_WRITE_HEADER").is_some() {
        bindings.write_to_file(&path);
    }
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    assert!(
        std::fs::read(path).unwrap() == generated,
        "include/burst.h is stale; run BURST_WRITE_HEADER=1 cargo test -p burst-c"
    );
}
