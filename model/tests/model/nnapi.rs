//! Validation of NNAPI operand lists.

use burst_model::nnapi::OperandType::{self, *};
use burst_model::nnapi::{Extension, Lifetime, Model, Operand, OperationType, Subgraph};

use crate::assert_fails;

/// A per-channel convolution, then a ReLU. Operands: 0 x, 1 filter, 2 bias, 3-6 scalars, 7 sums, 8 y.
fn convolution() -> Model {
    let image = || Operand::new(TensorQuant8Asymm, &[1, 2, 2, 1]).quantized(0.5, 128);
    let filter = Operand::new(TensorQuant8SymmPerChannel, &[1, 1, 1, 1]).per_channel(&[0.25], 0);
    let mut main = Subgraph::default();
    let mut inputs = vec![main.add_input(image())];
    inputs.push(main.add_operand(filter.with_values(&[3i8])));
    inputs.push(main.add_operand(Operand::new(TensorInt32, &[1]).with_values(&[0])));
    inputs.extend([1, 1, 1, 0].map(|value| main.add_operand(Operand::int32(value))));
    let (sums, y) = (main.add_operand(image()), main.add_output(image()));
    main.add_operation(OperationType::CONV_2D, &inputs, &[sums]);
    main.add_operation(OperationType::RELU, &[sums], &[y]);
    Model::new(main)
}

fn flag() -> Operand {
    Operand::new(TensorBool8, &[1])
}

fn negation() -> Subgraph {
    let mut subgraph = Subgraph::default();
    let (x, y) = (subgraph.add_input(flag()), subgraph.add_output(flag()));
    subgraph.add_operation(OperationType::LOGICAL_NOT, &[x], &[y]);
    subgraph
}

/// A branch or loop on a flag. Operands: 0 the flag, 1 and 2 the subgraph, 3 the result.
fn calling(kind: OperationType, callee: &Operand) -> Subgraph {
    let mut subgraph = Subgraph::default();
    let x = subgraph.add_input(flag());
    let [first, second] = [(); 2].map(|()| subgraph.add_operand(callee.clone()));
    let (inputs, y) = ([x, first, second, x], subgraph.add_output(flag()));
    subgraph.add_operation(kind, &inputs[usize::from(kind == OperationType::WHILE)..], &[y]);
    subgraph
}

fn control_flow(kind: OperationType) -> Model {
    let mut model = Model::default();
    model.main = calling(kind, &model.add_subgraph(negation()));
    model
}

fn models() -> [Model; 3] {
    [convolution(), control_flow(OperationType::IF), control_flow(OperationType::WHILE)]
}

/// Applies a mutation at every position that `count` gives, in every model. All must be refused.
#[track_caller]
fn assert_all_refused(count: impl Fn(&Subgraph) -> usize, mutate: impl Fn(&mut Subgraph, usize)) {
    for model in models() {
        for position in 0..count(&model.main) {
            let mut mutant = model.clone();
            mutate(&mut mutant.main, position);
            assert!(mutant == model || mutant.validate().is_err(), "accepted {:?}", mutant.main);
        }
    }
}

#[track_caller]
fn each_operand(mutate: impl Fn(&mut Operand)) {
    assert_all_refused(|main| main.operands.len(), |main, at| mutate(&mut main.operands[at]));
}

#[test]
fn valid_models_pass_and_survive_serialisation() {
    for model in models() {
        model.validate().unwrap();
        assert_eq!(
            postcard::from_bytes::<Model>(&postcard::to_stdvec(&model).unwrap()).unwrap(),
            model
        );
    }
}

#[test]
fn codes_match_nnapi() {
    assert_eq!(OperationType::all().count(), 106);
    assert_eq!(OperationType(105).name(), Some("REVERSE"));
    assert!(OperandType::all().enumerate().all(|(code, kind)| kind as usize == code));
    assert_eq!(OperandType::from_code(14), Some(TensorQuant8AsymmSigned));
    assert_eq!([-1, 16].map(OperandType::from_code), [None; 2]);
    for code in [-1, 106, 9_999, 10_001, 1 << 16] {
        assert_all_refused(
            |main| main.operations.len(),
            |main, at| main.operations[at].kind = OperationType(code),
        );
    }
}

#[test]
fn operand_mutations_are_refused() {
    each_operand(|operand| operand.dims.extend((!operand.kind.is_tensor()).then_some(1)));
    each_operand(|operand| operand.dims = vec![1 << 16; 2]);
    each_operand(|operand| operand.scale = -1.0);
    each_operand(|operand| operand.scale = f32::NAN);
    each_operand(|operand| match operand.kind {
        TensorInt32 => {}
        kind => operand.scale = if kind.has_scale() { 0.0 } else { 1.0 },
    });
    for zero_point in [-1, 256] {
        each_operand(|operand| operand.zero_point = zero_point);
    }
    for kind in OperandType::all() {
        each_operand(|operand| {
            if operand.kind != kind {
                // A well-formed operand of the other type, so that only its use is wrong.
                let dims: &[u32] = if kind.is_tensor() { &[1] } else { &[] };
                let other = Operand::new(kind, dims).quantized(f32::from(kind.has_scale()), 0);
                let other = if kind == TensorQuant8SymmPerChannel {
                    other.per_channel(&[1.0], 0)
                } else {
                    other
                };
                match &operand.lifetime {
                    // A filter may also have its input's type.
                    _ if operand.channels.is_some() && kind == TensorQuant8Asymm => {}
                    Lifetime::Constant(_) => {
                        *operand = other.with_values(&vec![0u8; kind.dtype().size()])
                    }
                    lifetime => *operand = Operand { lifetime: lifetime.clone(), ..other },
                }
            }
        });
    }
}

#[test]
fn structural_mutations_are_refused() {
    for lifetime in [Lifetime::Temporary, Lifetime::Input, Lifetime::Output, Lifetime::Subgraph(9)]
    {
        each_operand(|operand| operand.lifetime = lifetime.clone());
    }
    assert_all_refused(|main| main.operands.len(), |main, at| drop(main.operands.remove(at)));
    let operations = |main: &Subgraph| main.operations.len();
    assert_all_refused(operations, |main, at| drop(main.operations.remove(at)));
    assert_all_refused(operations, |main, at| main.operations.push(main.operations[at].clone()));
    assert_all_refused(operations, |main, at| main.operations.swap(0, at));
    let changes: [fn(&mut Vec<u32>); 4] =
        [|list| _ = list.pop(), |list| list.push(list[0]), |list| list[0] = 99, Vec::clear];
    for change in changes {
        assert_all_refused(operations, |main, at| change(&mut main.operations[at].inputs));
        assert_all_refused(operations, |main, at| change(&mut main.operations[at].outputs));
        assert_all_refused(|_| 1, |main, _| change(&mut main.inputs));
        assert_all_refused(|_| 1, |main, _| change(&mut main.outputs));
    }
    assert_fails(Model::default().validate(), "no operations");
}

#[test]
fn each_fault_is_named() {
    type Fault = fn(&mut Vec<Operand>);
    let faults: [(Fault, &str); 9] = [
        (|all| all[2].dims = vec![0], "operand 2 (TENSOR_INT32): a constant cannot be [?]"),
        (|all| all[2].dims.clear(), "a constant cannot be [...]"),
        (|all| all[2].dims = vec![2], "does not take 4 bytes"),
        (|all| all[1].channels = None, "channel scales"),
        (|all| all[0].channels = all[1].channels.clone(), "channel scales"),
        (|all| all[1] = all[1].clone().per_channel(&[1.0], 4), "on axis 4"),
        (|all| all[1] = all[1].clone().per_channel(&[1.0, 1.0], 0), "2 channels"),
        (|all| all[1] = all[1].clone().per_channel(&[0.0], 0), "must be positive"),
        (|all| all[8].scale = 1.0, "operation 1 (RELU): output 0 must have the scale"),
    ];
    for (fault, cause) in faults {
        let mut model = convolution();
        fault(&mut model.main.operands);
        assert_fails(model.validate(), cause);
    }
}

#[test]
fn control_flow_must_match_its_subgraphs() {
    for kind in [OperationType::IF, OperationType::WHILE] {
        let mut model = control_flow(kind);
        model.main.operands[3].dims = vec![2];
        assert_fails(model.validate(), "do not match at 0");

        let mut model = control_flow(kind);
        model.referenced[0].add_input(flag());
        assert_fails(model.validate(), "inputs number 2, not 1");

        let mut model = control_flow(kind);
        model.referenced[0] = model.main.clone();
        assert_fails(model.validate(), "refers to itself");

        let mut model = control_flow(kind);
        for _ in 0..100_000 {
            let caller = std::mem::take(&mut model.main);
            model.main = calling(kind, &model.add_subgraph(caller));
        }
        assert_fails(model.validate(), "nests deeper");
    }
}

#[test]
fn extensions_are_checked_and_allow_their_operations() {
    let with = |extensions: &[(&str, u16)]| {
        let mut model = convolution();
        model.main.operations[1].kind = OperationType(1 << 16);
        model.extensions = extensions
            .iter()
            .map(|&(name, prefix)| Extension { name: name.into(), prefix })
            .collect();
        model.validate()
    };
    with(&[("com.example_1", 1)]).unwrap();
    assert_fails(with(&[("com.example", 2)]), "does not exist");
    assert_fails(with(&[("example", 1)]), "cannot name");
    assert_fails(with(&[("com.Example", 1)]), "cannot name");
    assert_fails(with(&[("a.b", 1), ("a.b", 2)]), "repeats");
    assert_fails(with(&[("a.b", 1), ("a.c", 1)]), "repeats");
    assert_fails(with(&[("a.b", 0)]), "prefix of 0");
}
