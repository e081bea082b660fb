-- Run in Torch7: th tests/rnn/cells/record_torch7.lua tests/data/cells
-- A hand-written GRU with hard sigmoids. NAME.json holds x and y, time-major.
require 'nngraph'
require 'rnn'
torch.setdefaulttensortype('torch.FloatTensor')
torch.manualSeed(0)

local x, h = nn.Identity()(), nn.Identity()()
local both = nn.CAddTable(){nn.Linear(5, 6)(x), nn.Linear(3, 6)(h)}
local function gate(start)
   local line = nn.AddConstant(0.5)(nn.MulConstant(0.2)(nn.Narrow(2, start, 3)(both)))
   return nn.Clamp(0, 1)(line)
end
local z, r = gate(1), gate(4)
local n = nn.Tanh()(nn.CAddTable(){nn.Linear(5, 3)(x), nn.Linear(3, 3)(nn.CMulTable(){r, h})})
local kept = nn.CMulTable(){nn.AddConstant(1)(nn.MulConstant(-1)(z)), h}
local step = nn.gModule({x, h}, {nn.CAddTable(){nn.CMulTable(){z, n}, kept}})
for _, node in ipairs(step.forwardnodes) do
   node.data.annotations._debugLabel = nil  -- it holds a path
end
local model = nn.Sequencer(nn.Recurrence(step, 3, 1))
for _, weight in ipairs(model:parameters()) do weight:uniform(-2, 2) end
model:evaluate()
torch.save(arg[1] .. '/torch7_hard_gru.t7', model)

local function text(tensor)
   if type(tensor) == 'number' then return string.format('%.9g', tensor) end
   local items = {}
   for index = 1, tensor:size(1) do items[index] = text(tensor[index]) end
   return '[' .. table.concat(items, ',') .. ']'
end
local data = torch.Tensor(4, 2, 5):uniform(-1, 1)
local file = io.open(arg[1] .. '/torch7_hard_gru.json', 'w')
file:write('{"x": ', text(data), ', "y": ', text(model:forward(data)), '}\n')
file:close()
