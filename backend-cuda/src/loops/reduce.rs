//! Kernels with reduced axes. A team of threads makes one pass over its row for each round.
//!
//! A *resident* function holds the row in registers, so that a softmax or a normalisation reads
//! memory once. A *streamed* one takes any row, and reads it again in each pass. It also serves
//! rows that are cut into parts: it is then launched once for each pass, takes the earlier passes'
//! results from scratch memory, and leaves its own there. Sums thus need no atomics, and give the
//! same bits on every run.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::kernel::{Dependence, Expr, Kernel, PerReg, Reg, Store};
use tenfuse_ir::{ReduceOp, Size, error};

use super::lanes::Lanes;
use super::layout::{Direction, Layout, MOST_THREADS};
use super::work::{Work, kept};
use super::{axes, checks, count};
use crate::code::{Code, Function, Reach, Scope, binary, literal, put, value_type};
use crate::plan::{Call, Generated, LaunchPlan, ceil_div};

const SUPPORT: &str = include_str!("reduce.cu");
/// How a function declares the shared memory that its threads exchange values through.
pub(crate) const SLOTS: &str = "__shared__ u64 slots";
/// The registers that a thread may spend on each value that it keeps, and on all of them.
const REGISTERS_EACH: usize = 32;
const REGISTERS_IN_ALL: usize = 64;
/// The most instructions to unroll a resident function to.
const MOST_UNROLLED: usize = 1536;

/// One pass over a row.
struct Pass<'a> {
    /// Each reduction that ends with it: its result, its operation and its operand.
    reductions: Vec<(Reg, ReduceOp, Reg)>,
    checks: Vec<Reg>,
    stores: Vec<&'a Store>,
    /// The values that it takes from registers, and those that it leaves there, if resident.
    reuses: Vec<Reg>,
    keeps: Vec<Reg>,
}

/// The kinds of function.
#[derive(Clone, Copy)]
enum Form {
    /// A thread holds `trips` groups of lanes. Rows of a constant length fix the layout.
    Resident {
        trips: i64,
        fixed: Option<Layout>,
    },
    Streamed(Direction),
}

/// A kernel, taken apart into passes.
struct Reduction<'a> {
    kernel: &'a Kernel,
    regs: PerReg<Dependence>,
    passes: Vec<Pass<'a>>,
    /// The stores that happen once for each row.
    row_stores: Vec<&'a Store>,
}

pub(super) fn generate(name: &str, kernel: &Kernel) -> Generated {
    let (reduction, direction) = (Reduction::new(kernel), Direction::of(kernel));
    let (lanes, single) = (Lanes::widest(kernel, false), Lanes::single());
    let (rows, points) = (count(&axes(kernel, false)), count(&axes(kernel, true)));
    let groups = count(&lanes.grouped(axes(kernel, true)));

    let resident = reduction.resident(&lanes, &groups).filter(|_| direction == Direction::Rows);
    let mut functions = Vec::new();
    let (reach, has_single) = (Reach::of(kernel), !lanes.multiples.is_empty());
    let mut add = |lanes: &Lanes, form: Form| {
        let is_general =
            lanes.multiples.is_empty() && !matches!(form, Form::Resident { fixed: None, .. });
        functions.push(reduction.function(name, lanes, form, reach.is_short(is_general)));
        functions.len() - 1
    };
    let in_registers = resident.map(|form| (add(&lanes, form), form));
    let wide = match in_registers {
        Some((function, Form::Resident { fixed: Some(_), .. })) => function,
        _ => add(&lanes, Form::Streamed(direction)),
    };
    let narrow = if has_single { add(&single, Form::Streamed(direction)) } else { wide };

    let results: usize = reduction.passes.iter().map(|pass| pass.reductions.len()).sum();
    let rounds = reduction.passes.iter().filter(|pass| !pass.reductions.is_empty()).count();
    let ends_with_pass = reduction.passes.len() > rounds;
    let planner = move |call: &Call| {
        let fits = |function: usize| function == narrow || reach.allows(call.sizes);
        let (suited, rows) = (lanes.suit(call)? && fits(wide), call.size(&rows)?);
        let groups = call.size(if suited { &groups } else { &points })?;
        if let Some((function, Form::Resident { trips, fixed })) = in_registers.filter(|_| suited)
            && fits(function)
            && let Some(layout) = fixed.or_else(|| Layout::resident(groups, trips))
        {
            let mut step = layout.step(function, rows);
            step.arguments.extend(fixed.is_none().then(|| layout.team.ilog2().into()));
            return Ok(step.into());
        }
        let layout = Layout::streamed(direction, rows, groups, call.processors);
        let mut plan = LaunchPlan::default();
        for round in 0..=if layout.parts > 1 { rounds } else { 0 } {
            let mut step = layout.step(if suited { wide } else { narrow }, rows);
            step.arguments.extend([layout.team, layout.parts].map(|n| n.ilog2().into()));
            step.arguments.push(round as i64);
            if round == rounds && !ends_with_pass {
                step.grid[1] = 1;
            }
            plan.steps.push(step);
        }
        if layout.parts > 1 {
            let bytes = (rows as usize).checked_mul(8 * results * layout.parts as usize);
            plan.scratch = bytes.ok_or_else(|| error!(Memory, "{rows} rows are too many"))?;
        }
        Ok(plan)
    };
    Generated { functions, planner: Box::new(planner) }
}

impl<'a> Reduction<'a> {
    fn new(kernel: &'a Kernel) -> Self {
        let (regs, reduced) = (kernel.dependences(), kernel.reduced_axes());
        let of_index = |store: &Store| Dependence::of_index(&store.index, &regs);
        let (row_stores, stores): (Vec<_>, Vec<_>) =
            kernel.stores.iter().partition(|store| of_index(store).axes & reduced == 0);
        let pass = |round: u32| {
            let reductions = kernel.body.iter().filter_map(|(reg, inst)| match inst.expr {
                Expr::Reduce(op, operand) if regs[operand].stage == round => {
                    Some((reg, op, operand))
                }
                _ => None,
            });
            let is_due = |value: Dependence| value.stage == round && value.axes & reduced != 0;
            let stores =
                stores.iter().filter(|store| is_due(of_index(store).union(regs[store.value])));
            Pass {
                reductions: reductions.collect(),
                checks: checks(kernel).filter(|&reg| is_due(regs[reg])).collect(),
                stores: stores.copied().collect(),
                reuses: Vec::new(),
                keeps: Vec::new(),
            }
        };
        let has_work =
            |pass: &Pass| pass.reductions.len() + pass.checks.len() + pass.stores.len() > 0;
        let passes = (0..).map(pass).take_while(has_work).collect();
        let mut reduction = Self { kernel, regs, passes, row_stores };
        reduction.choose_kept();
        reduction
    }

    /// Has each pass reuse whatever an earlier one computed, so that nothing is computed twice.
    fn choose_kept(&mut self) {
        let (last, reduced) = (self.kernel.axes.len() - 1, self.kernel.reduced_axes());
        let mut computed_in = SecondaryMap::<Reg, Option<usize>>::new();
        for at in 0..self.passes.len() {
            let known = |reg: Reg| computed_in[reg].is_some() || self.regs[reg].axes & reduced == 0;
            for reg in self.passes[at].work().reach(self.kernel, known) {
                match computed_in[reg] {
                    Some(earlier) => {
                        self.passes[at].reuses.push(reg);
                        if !self.passes[earlier].keeps.contains(&reg) {
                            self.passes[earlier].keeps.push(reg);
                        }
                    }
                    None if self.regs[reg].axes >> last & 1 != 0 => computed_in[reg] = Some(at),
                    None => {}
                }
            }
        }
    }

    /// The resident form, if there is anything to keep and some row could fit.
    fn resident(&self, lanes: &Lanes, groups: &Size) -> Option<Form> {
        let registers = |reg: &Reg| lanes.width * self.kernel.body[*reg].dtype.bytes().div_ceil(4);
        let kept = || self.passes.iter().flat_map(|pass| &pass.keeps).map(registers);
        let trips = (REGISTERS_EACH / kept().max()?)
            .min(REGISTERS_IN_ALL / kept().sum::<usize>())
            .min(MOST_UNROLLED / (lanes.width * self.kernel.body.len()))
            .min(16) as i64;
        if let Some(groups) = groups.as_const() {
            let layout = Layout::resident(groups, trips)?;
            return Some(Form::Resident {
                trips: ceil_div(groups, layout.team),
                fixed: Some(layout),
            });
        }
        // Rows over several axes of unknown length are images, which seldom fit.
        let is_line = self.kernel.reduced_axes().count_ones() == 1;
        (is_line && trips > 0).then_some(Form::Resident { trips: trips.min(4), fixed: None })
    }

    fn function(&self, name: &str, lanes: &Lanes, form: Form, is_short: bool) -> Function {
        let mut code = Code::new(self.kernel).with_short_indices(is_short);
        let mut scope = Scope::new(self.kernel);
        code.require(SUPPORT);
        code.least_blocks(1);
        let (kind, threads, copies) = match form {
            Form::Resident { trips, fixed } => {
                ("resident", fixed.map_or(MOST_THREADS, |layout| layout.threads), trips as usize)
            }
            Form::Streamed(Direction::Rows) => ("rows", MOST_THREADS, self.unrolling(lanes)),
            Form::Streamed(Direction::Columns) => ("columns", MOST_THREADS, self.unrolling(lanes)),
        };
        put!(code, "{SLOTS}[{threads}];");
        self.find_row(&mut code, lanes, form);
        let mut slot = 0;
        for (round, pass) in self.passes.iter().enumerate() {
            self.row_values(&mut code, &mut scope, round);
            for &(reg, op, _) in &pass.reductions {
                let dtype = self.kernel.body[reg].dtype;
                put!(code, "{} {reg}_part = {};", value_type(dtype), literal(op.identity(dtype)));
            }
            match form {
                Form::Resident { trips, .. } => {
                    self.resident_pass(&mut code, &scope, lanes, pass, trips);
                    self.combine(&mut code, &mut scope, pass);
                }
                Form::Streamed(_) => self.streamed_round(&mut code, &mut scope, lanes, round, slot),
            }
            slot += pass.reductions.len();
        }
        self.row_values(&mut code, &mut scope, self.passes.len());
        if !self.row_stores.is_empty() {
            code.line("if (live && first == 0) {");
            self.row_stores.iter().for_each(|store| scope.store(&mut code, store));
            code.line("}");
        }
        let mut function = code.finish(format!("{name}_{kind}{}", lanes.suffix()), threads as u32);
        function.cost += (copies * lanes.width * self.kernel.body.len() / 4) as u32;
        function
    }

    /// Declares the thread's `row`, and the `first` of the row's `groups` that it takes.
    fn find_row(&self, code: &mut Code, lanes: &Lanes, form: Form) {
        match form {
            Form::Resident { fixed: Some(layout), .. } => {
                put!(code, "const int team_bits = {};", layout.team.ilog2());
            }
            Form::Resident { .. } => code.argument("team_bits"),
            Form::Streamed(_) => {
                ["team_bits", "part_bits", "this_round"]
                    .into_iter()
                    .for_each(|name| code.argument(name));
                code.scratch("u64");
            }
        }
        let (parallel, int) = (axes(self.kernel, false), code.int());
        let groups = count(&lanes.grouped(axes(self.kernel, true)));
        put!(code, "const {int} rows = {};", code.index(&count(&parallel), &[]));
        put!(code, "const {int} groups = {};", code.index(&groups, &[]));
        code.line("const u32 teams = blockDim.x >> team_bits;");
        let (low, team) = match form {
            Form::Streamed(Direction::Columns) => {
                ("__popc(teams - 1)", "threadIdx.x & (teams - 1)")
            }
            _ => ("0", "threadIdx.x >> team_bits"),
        };
        put!(code, "const int low_bit = {low};");
        code.line("const int member = threadIdx.x >> low_bit & ((1 << team_bits) - 1);");
        put!(code, "const {int} wanted = ({int})blockIdx.x * teams + ({team});");
        code.line("// A team past the end repeats the last row, so that it joins every shuffle.");
        put!(code, "const bool live = wanted < rows;\nconst {int} row = live ? wanted : rows - 1;");
        code.unflatten("row", &parallel);
        if let Form::Streamed(_) = form {
            code.line("const int first = (blockIdx.y << team_bits) + member;");
            code.line("const int step = 1 << (team_bits + part_bits);");
            put!(
                code,
                "const {int} trips = (groups - first + step - 1) >> (team_bits + part_bits);"
            );
        } else {
            code.line("const int first = member;");
        }
    }

    /// Computes what is the same along the row and needs no more than `round` passes.
    fn row_values(&self, code: &mut Code, scope: &mut Scope, round: usize) {
        for reg in self.kernel.body.keys() {
            let Dependence { axes, stage: needs, .. } = self.regs[reg];
            if axes & self.kernel.reduced_axes() == 0 && needs as usize <= round {
                scope.compute(code, reg);
            }
        }
    }

    /// A pass without branches, so that all of a thread's loads are in flight together.
    fn resident_pass(
        &self,
        code: &mut Code,
        scope: &Scope,
        lanes: &Lanes,
        pass: &Pass,
        trips: i64,
    ) {
        let mut work = Work { reused: pass.reuses.clone(), ..pass.work() };
        work.guard = Some("live && inside");
        for &reg in &pass.keeps {
            let dtype = value_type(self.kernel.body[reg].dtype);
            put!(code, "{dtype} {reg}_kept[{trips}][{}];", lanes.width);
            work.statements.push(format!("{} = {reg};", kept(reg, lanes)));
        }
        for &(reg, op, operand) in &pass.reductions {
            work.statements.push(format!("if (inside) {}", self.accumulate(reg, op, operand)));
        }
        put!(code, "#pragma unroll\nfor (int trip = 0; trip < {trips}; ++trip) {{");
        code.line("const bool inside = first + (trip << team_bits) < (int)groups;");
        put!(code, "const {} at = inside ? first + (trip << team_bits) : 0;", code.int());
        lanes.locate(code, "at", &lanes.grouped(axes(self.kernel, true)));
        work.write(code, scope.clone(), lanes);
        code.line("}");
    }

    /// A pass and the exchange that ends it. Its reductions have the places in scratch memory from
    /// number `slot` on.
    fn streamed_round(
        &self,
        code: &mut Code,
        scope: &mut Scope,
        lanes: &Lanes,
        round: usize,
        slot: usize,
    ) {
        let pass = &self.passes[round];
        if pass.reductions.is_empty() {
            return self.streamed_pass(code, scope, lanes, pass);
        }
        let place = |at: usize, part: &str| {
            format!("scratch[(({}ll << part_bits) + {part}) * rows + row]", slot + at)
        };
        put!(code, "if (this_round <= {round}) {{");
        self.streamed_pass(code, scope, lanes, pass);
        code.line("} else {\n#pragma unroll 1");
        code.line("for (int part = member; part < 1 << part_bits; part += 1 << team_bits) {");
        for (at, &(reg, op, _)) in pass.reductions.iter().enumerate() {
            let dtype = value_type(self.kernel.body[reg].dtype);
            let earlier = format!("tf_from_bits<{dtype}>({})", place(at, "part"));
            code.line(self.accumulate(reg, op, earlier));
        }
        code.line("}\n}");
        self.combine(code, scope, pass);
        put!(code, "if (part_bits > 0 && this_round == {round}) {{");
        for (at, (reg, ..)) in pass.reductions.iter().enumerate() {
            put!(code, "if (live && member == 0) {} = tf_to_bits({reg});", place(at, "blockIdx.y"));
        }
        code.line("return;\n}");
    }

    fn streamed_pass(&self, code: &mut Code, scope: &Scope, lanes: &Lanes, pass: &Pass) {
        let statements = pass.reductions.iter().map(|&(reg, op, x)| self.accumulate(reg, op, x));
        put!(code, "#pragma unroll {}", self.unrolling(lanes));
        put!(code, "for ({} trip = 0; trip < (live ? trips : 0); ++trip) {{", code.int());
        put!(code, "const {} at = first + trip * step;", code.int());
        lanes.locate(code, "at", &lanes.grouped(axes(self.kernel, true)));
        Work { statements: statements.collect(), ..pass.work() }.write(code, scope.clone(), lanes);
        code.line("}");
    }

    /// The trips to unroll, for a thread to have about 16 bytes of each operand in flight.
    fn unrolling(&self, lanes: &Lanes) -> usize {
        (4 / lanes.width).max(1)
    }

    /// Declares the pass's results, from what each thread of the team has gathered.
    fn combine(&self, code: &mut Code, scope: &mut Scope, pass: &Pass) {
        for &(reg, op, _) in &pass.reductions {
            let dtype = self.kernel.body[reg].dtype;
            let (name, combined) = (value_type(dtype), binary(op.binary(), dtype, "a", "b"));
            let combine = format!("[]({name} a, {name} b) {{ return {combined}; }}");
            scope.bind(
                code,
                reg,
                &format!("tf_reduce({reg}_part, low_bit, team_bits, slots, {combine})"),
            );
        }
    }

    fn accumulate(&self, reg: Reg, op: ReduceOp, value: impl ToString) -> String {
        let (part, dtype) = (format!("{reg}_part"), self.kernel.body[reg].dtype);
        format!("{part} = {};", binary(op.binary(), dtype, &part, &value.to_string()))
    }
}

impl<'a> Pass<'a> {
    fn work(&self) -> Work<'a> {
        let operands = self.reductions.iter().map(|&(_, _, operand)| operand);
        let results = operands.chain(self.checks.iter().copied()).collect();
        Work { results, stores: self.stores.clone(), ..Work::default() }
    }
}
