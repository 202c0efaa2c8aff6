"""The running sums of one weight, and the low-rank sketch of its inputs' covariance."""

import torch

RANK = 128
#: The last directions of a running sketch are poor, so it has some to spare.
_KEPT = RANK + 32
#: Rows wait until there are this many.
_BATCH = 512


class Sketch:
    """Rows whose outer products sum to those of the inputs, in the leading directions of their
    correlation matrix. They are a projection of the inputs, so they never overstate a variance.
    """

    def __init__(self) -> None:
        self._rows: torch.Tensor | None = None
        self._squares: torch.Tensor | float = 0.0
        self._waiting: list[torch.Tensor] = []
        self._tokens = 0

    def add(self, inputs: torch.Tensor) -> None:
        self._waiting.append(inputs.clone() if len(inputs) < _BATCH else inputs)
        if sum(map(len, self._waiting)) >= _BATCH:
            self._update()

    def _update(self) -> None:
        for inputs in self._waiting:
            self._squares = self._squares + inputs.square().sum(0)
            self._tokens += len(inputs)
        scales = self._scales()
        rows = torch.cat(self._waiting if self._rows is None else [self._rows, *self._waiting])
        rows, self._waiting = rows / scales, []
        directions = rows[:_KEPT]
        # Subspace iteration, which starts from the earlier result.
        for _ in range(2 if len(rows) > _KEPT else 0):
            directions = torch.linalg.qr(rows @ directions.T).Q.T @ rows
        self._rows = directions * scales

    def _scales(self) -> torch.Tensor:
        return torch.as_tensor(self._squares).clamp_min(1e-30).sqrt()

    def factor(self) -> torch.Tensor | None:
        """`[columns, rank]`: its outer product is the correlation matrix, but for a diagonal."""
        if self._waiting:
            self._update()
        if self._rows is None:
            return None
        rows = (self._rows / self._scales()).cpu().double()
        columns = rows.shape[1]
        rank = min(RANK, columns // 4, self._tokens // 16)
        if rank == 0:
            return None
        variances, vectors = torch.linalg.eigh(rows @ rows.T)
        variances, rows = variances[-rank:].clamp_min(1e-12), vectors[:, -rank:].T @ rows
        # As in probabilistic PCA, each direction leaves to the diagonal what all others have.
        floor = (columns - variances.sum()).clamp_min(0) / (columns - rank)
        return (rows.T * (1 - floor / variances).clamp_min(0).sqrt()).half().contiguous()


class Statistics:
    """Each sum has a row for each matrix of a stack, and a column for each input."""

    def __init__(
        self,
        elements: int,
        matrices: int,
        columns: int,
        sketch: Sketch | None,
        device: torch.device,
    ) -> None:
        self.elements, self.matrices, self.columns = elements, matrices, columns
        self.sketch = sketch
        self.counts = torch.zeros(matrices, 1, device=device)
        self.squares = torch.zeros(matrices, columns, device=device)
        #: The same squares, each times the squared length of the gradient at its token.
        self.weighted = torch.zeros(matrices, columns, device=device)

    def add_inputs(self, matrices: slice, inputs: torch.Tensor) -> None:
        # Some models give every expert every token, as zeros where it is not chosen.
        self.counts[matrices, 0] += inputs.any(-1).sum(-1) if len(inputs) > 1 else inputs.shape[1]
        self.squares[matrices] += inputs.square().sum(1)

    def add_gradients(self, matrices: slice, inputs: torch.Tensor, weights: torch.Tensor) -> None:
        self.weighted[matrices] += (weights @ inputs.square())[:, 0]
