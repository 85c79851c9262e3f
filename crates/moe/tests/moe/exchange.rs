//! Both sides of an exchange between ranks.

use fusewire_moe::*;
use fusewire_testkit::compare::assert_refused;
use fusewire_testkit::*;

use crate::problem::random_ids;

/// Ranks, experts, `top_k`, `hidden` and tokens.
const SIZES: &[[usize; 5]] =
    &[[4, 8, 3, 136, 45], [1, 5, 1, 7, 3], [2, 2, 32, 256, 70], [40, 120, 8, 300, 2100], [3, 6, 2, 16, 0]];

struct Case {
    exchange: Exchange,
    x: HostTensor,
    ids: Vec<i64>,
    gates: HostTensor,
    plan: Vec<i32>,
    packets: Vec<u8>,
}

impl Case {
    fn new([ranks, experts, top_k, hidden, tokens]: [usize; 5], fp8: bool, capacity: Option<usize>) -> Self {
        let exchange = Exchange::new(ranks, experts, top_k, hidden, DType::BF16).unwrap();
        let exchange = if fp8 { exchange.fp8().unwrap() } else { exchange };
        let exchange = capacity.map_or(exchange, |capacity| exchange.capacity(capacity).unwrap());
        let mut ids = Vec::from_iter(random_ids(tokens * top_k, experts, 1).into_iter().map(i64::from));
        ids.iter_mut().step_by(11).zip([experts as i64, 1 << 32, -2]).for_each(|(id, other)| *id = other);
        let [x, gates] =
            [hidden, top_k].map(|cols| normal(Shape::new(DType::BF16, tokens, cols), cols as u64));

        let plan = reference::Exchange(exchange).plan(&ids).unwrap();
        let count = capacity.map_or(plan[..ranks].iter().sum::<i32>() as usize, |each| ranks * each);
        let mut packets = vec![0; count * exchange.packet_len()];
        reference::Exchange(exchange).pack(&x, &ids, &gates, &plan, &mut packets).unwrap();
        Self { exchange, x, ids, gates, plan, packets }
    }
}

#[test]
fn a_token_goes_once_to_each_rank_with_its_own_choices() {
    let exchange = Exchange::new(2, 4, 3, 1, DType::F32).unwrap();
    let (ids, x) =
        ([3, 0, 2, 1, 0, -1, 4, -1, 2], HostTensor::from_slice(&[10f32, 20.0, 30.0], 3, 1).unwrap());
    let gates =
        HostTensor::from_fn(Shape::new(DType::F32, 3, 3), |token, choice| (3 * token + choice + 1) as f32);
    let (on_cpu, mut packets) = (reference::Exchange(exchange), [0; 4 * 128]);
    let plan = on_cpu.plan(&ids).unwrap();
    assert_eq!(plan, [2, 2, 2, 0, -1, 1, -1, -1, -1, -1, 3]);
    on_cpu.pack(&x, &ids, &gates, &plan, &mut packets).unwrap();
    let (tokens, their_ids, their_gates) = on_cpu.unpack(&packets).unwrap();
    assert!(tokens.values().eq([10.0, 20.0, 10.0, 30.0]));
    assert_eq!(their_ids, [-1, 0, -1, 1, 0, -1, 1, -1, 0, -1, -1, 0]);
    assert!(their_gates.values().eq([0, 2, 0, 4, 5, 0, 1, 0, 3, 0, 0, 9].map(|gate| gate as f32)));
    assert!(on_cpu.sum(&tokens, &plan).unwrap().values().eq([20.0, 20.0, 30.0]));

    let short = reference::Exchange(exchange.capacity(1).unwrap()).plan(&ids).unwrap();
    assert_eq!(short, [2, 2, 1, 0, -1, -1, -1, -1, -1, -1, -1]);
}

#[test]
fn spare_packets_choose_nothing_and_fp8_tokens_keep_three_bits() {
    let Case { exchange, x, plan, packets, .. } = Case::new(SIZES[0], true, Some(45));
    let (tokens, ids, _) = reference::Exchange(exchange).unpack(&packets).unwrap();
    for (row, ids) in ids.chunks(3).enumerate() {
        assert_eq!(ids == [-1; 3], row % 45 >= plan[row / 45] as usize, "packet {row}");
    }
    let mut wanted = tokens.clone();
    reference::Exchange(exchange).spread(&x, &plan, &mut wanted).unwrap();
    assert!(tokens != wanted);
    assert!(
        tokens
            .values()
            .zip(wanted.values())
            .all(|(got, wanted)| (got - wanted).abs() <= wanted.abs() / 16.0 + 1e-4)
    );
}

#[test]
fn what_does_not_fit_is_refused() {
    let new = |ranks, top_k, dtype| Exchange::new(ranks, 8, top_k, 16, dtype);
    assert_refused(new(3, 2, DType::BF16), "experts", Rule::Value);
    assert_refused(new(0, 2, DType::BF16), "experts", Rule::Value);
    assert_refused(new(2, 33, DType::BF16), "top_k", Rule::Limit);
    assert_refused(new(2, 2, DType::F16).unwrap().fp8(), "dtype", Rule::DType);
    assert_refused(new(2, 2, DType::F16).unwrap().capacity(0), "capacity", Rule::Limit);

    let Case { exchange, x, ids, gates, plan, mut packets } = Case::new(SIZES[0], false, Some(9));
    let (on_cpu, each) = (reference::Exchange(exchange), exchange.packet_len());
    assert_refused(on_cpu.plan(&ids[1..]), "ids", Rule::Shape);
    assert_refused(on_cpu.pack(&gates, &ids, &gates, &plan, &mut packets), "x", Rule::Shape);
    assert_refused(on_cpu.pack(&x, &ids, &gates, &plan[1..], &mut packets), "plan", Rule::Shape);
    assert_refused(on_cpu.pack(&x, &ids, &gates, &plan, &mut packets[each..]), "packets", Rule::Shape);
    assert_refused(on_cpu.unpack(&packets[1..]), "packets", Rule::Shape);
    assert_refused(on_cpu.sum(&x, &plan), "y", Rule::Shape);
}

mod gpu {
    use std::sync::Arc;

    use fusewire_moe::cudarc::driver::CudaStream;
    use fusewire_testkit::compare::{Judge, identical};

    use super::*;

    /// Packets are compared byte for byte, so that what is not written shows too.
    fn check(stream: &Arc<CudaStream>, case: Case, placement: Placement) -> Result<()> {
        let (Case { exchange, x, ids, gates, plan, packets }, on_cpu) =
            (&case, reference::Exchange(case.exchange));
        let name = format!("{exchange:?} {placement:?}");
        let (on_gpu, mut its_plan) =
            (|host| Guarded::new(stream, host, placement), stream.clone_htod(&vec![77; plan.len()])?);
        let (wide_ids, narrow_ids) =
            (ids, Vec::from_iter(ids.iter().map(|&id| i32::try_from(id).unwrap_or(-1))));
        exchange.plan(stream, &stream.clone_htod(&narrow_ids)?, &mut its_plan)?;
        assert!(stream.clone_dtoh(&its_plan)? == *plan, "plan of i32 ids: {name}");
        let ids = stream.clone_htod(wide_ids)?;
        exchange.plan(stream, &ids, &mut its_plan)?;
        assert!(stream.clone_dtoh(&its_plan)? == *plan, "plan: {name}");

        let mut its_packets = Guarded::bytes(stream, packets.len());
        stream.memset_zeros(&mut its_packets.bytes_mut())?;
        exchange.pack(
            stream,
            on_gpu(x).view(),
            &ids,
            on_gpu(gates).view(),
            &its_plan,
            &mut its_packets.bytes_mut(),
        )?;
        assert!(its_packets.download().bytes() == packets, "packets: {name}");

        let (tokens, wanted_ids, wanted_gates) = on_cpu.unpack(packets)?;
        let [mut expanded, mut gates, mut sums] =
            [&tokens, &wanted_gates, x].map(|like| Guarded::poisoned(stream, like.shape(), placement));
        let (bytes, mut ids) = (its_packets.bytes_view(), stream.clone_htod(&vec![77; wanted_ids.len()])?);
        let in_place = exchange.tokens_in(&bytes).ok();
        exchange.unpack(
            stream,
            &bytes,
            in_place.is_none().then(|| expanded.view_mut()),
            &mut ids,
            gates.view_mut(),
        )?;
        assert!(stream.clone_dtoh(&ids)? == wanted_ids, "ids: {name}");
        identical(&gates.download(), &wanted_gates).in_case(&name);
        if in_place.is_none() {
            identical(&expanded.download(), &tokens).in_case(&name);
        }

        exchange.sum(stream, in_place.unwrap_or(expanded.view()), &its_plan, sums.view_mut())?;
        identical(&sums.download(), &on_cpu.sum(&tokens, plan)?).in_case(&name);
        let (mut rows, mut wanted) =
            (Guarded::poisoned(stream, tokens.shape(), placement), poison(tokens.shape()));
        exchange.spread(stream, on_gpu(x).view(), &its_plan, rows.view_mut())?;
        on_cpu.spread(x, plan, &mut wanted)?;
        identical(&rows.download(), &wanted).in_case(&name);
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_step_gives_the_references_bytes() -> Result<()> {
        let stream = gpu();
        for (&sizes, fp8) in SIZES.iter().flat_map(|sizes| [(sizes, false), (sizes, true)]) {
            // The last capacity drops tokens for some ranks, and leaves spare packets for others.
            let capacities = [None, Some(sizes[4] + 1), Some(sizes[4] / 5 + 1)];
            for (capacity, placement) in capacities.into_iter().zip(Placement::ALL) {
                check(&stream, Case::new(sizes, fp8, capacity), placement)?;
            }
        }
        Ok(())
    }
}
