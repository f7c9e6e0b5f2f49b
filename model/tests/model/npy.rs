//! numpy's files.

use burst_model::{DataType, Tensor};

/// A file of format 2.0.
fn file(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

#[test]
fn what_is_written_reads_back() {
    for dtype in [DataType::F16, DataType::F64, DataType::I8, DataType::U32, DataType::Bool] {
        for dims in [&[][..], &[3], &[2, 0], &[2, 1, 4]] {
            let tensor = Tensor::filled(dtype, dims, 1.0).unwrap();
            let bytes = tensor.to_npy();
            assert_eq!((bytes.len() - tensor.bytes().len()) % 64, 0);
            assert_eq!(Tensor::from_npy(&bytes).unwrap(), tensor);
        }
    }
}

#[test]
fn fortran_order_and_big_endian_are_converted() {
    let bytes = file(">i2", "True", "(2, 3)", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0]);
    assert_eq!(
        Tensor::from_npy(&bytes).unwrap(),
        Tensor::new(&[2, 3], &[1i16, 2, 3, 4, 5, 256]).unwrap()
    );
}

#[test]
fn bad_files_are_refused() {
    let cause = |bytes: Vec<u8>| Tensor::from_npy(&bytes).unwrap_err().to_string();
    assert!(cause(file("<c8", "False", "()", &[0; 8])).contains("<c8"));
    assert!(cause(file("<f4", "False", "(2,)", &[0; 7])).contains("f32[2] does not take 7 bytes"));
    assert!(Tensor::from_npy(&file("<f4", "False", "(4294967296, 4294967296, 4)", &[])).is_err());
    assert!(Tensor::from_npy(&file("<f4", "False", &"(".repeat(50_000), &[])).is_err());
    assert!(Tensor::from_npy(b"\x93NUMPY\x02\x00\xff\xff\xff\xff").is_err());
    assert!(Tensor::from_npy(b"\x93NUM").is_err());
}
