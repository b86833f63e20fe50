//! The shape of one matrix product, and where its matrices lie.

/// One product, with a row-major C. Arrays are in the order A, B, C, and sizes are in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Product {
    /// A is m × k, B is k × n, and C is m × n.
    pub mnk: [usize; 3],
    /// Whether A and B are column-major.
    pub transposed: [bool; 2],
    /// Whether they count as their conjugates.
    pub conjugated: [bool; 2],
    /// The distance between neighbours in a line.
    pub across: usize,
    /// The unused elements behind each line. A line is a row of a row-major matrix.
    pub padding: [usize; 3],
    /// Where each matrix starts in its operand's buffer.
    pub starts: [usize; 3],
}

impl Product {
    /// A product of dense, row-major matrices.
    pub fn new(mnk: [usize; 3], starts: [usize; 3]) -> Self {
        Self {
            mnk,
            transposed: [false; 2],
            conjugated: [false; 2],
            across: 1,
            padding: [0; 3],
            starts,
        }
    }

    /// Whether an operand's lines are its rows.
    pub fn is_row_major(&self, operand: usize) -> bool {
        operand == 2 || !self.transposed[operand]
    }

    /// An operand's rows and columns.
    pub fn shape(&self, operand: usize) -> [usize; 2] {
        let [m, n, k] = self.mnk;
        [[m, k], [k, n], [m, n]][operand]
    }

    /// The number and the length of an operand's lines.
    pub fn lines(&self, operand: usize) -> [usize; 2] {
        let [rows, cols] = self.shape(operand);
        match self.is_row_major(operand) {
            true => [rows, cols],
            false => [cols, rows],
        }
    }

    /// The distance from one line of an operand to the next.
    pub fn pitch(&self, operand: usize) -> usize {
        (self.lines(operand)[1] + self.padding[operand]) * self.across
    }

    /// The distances from one row of an operand to the next, and from one column.
    pub fn strides(&self, operand: usize) -> [usize; 2] {
        match self.is_row_major(operand) {
            true => [self.pitch(operand), self.across],
            false => [self.across, self.pitch(operand)],
        }
    }

    /// Where an element lies in its operand's buffer.
    pub fn place(&self, operand: usize, [row, col]: [usize; 2]) -> usize {
        let [down, across] = self.strides(operand);
        self.starts[operand] + row * down + col * across
    }

    /// The room that A, B and C take, with their padding.
    pub fn lens(&self) -> [usize; 3] {
        [0, 1, 2].map(|operand| self.lines(operand)[0] * self.pitch(operand))
    }

    /// Number `index` of the products that lie end to end from this one on.
    #[must_use]
    pub fn nth(self, index: usize) -> Self {
        let lens = self.lens();
        let starts = [0, 1, 2].map(|operand| self.starts[operand] + index * lens[operand]);
        Self { starts, ..self }
    }
}
