-- th torch7_layers.lua JOBS OUT: runs each job's layer on each of its inputs.
require 'rnn'
torch.setdefaulttensortype('torch.FloatTensor')

-- The tests leave out the buffers and derived fields that a constructor would make.
local BUILT_FROM = {
   ['nn.View'] = function(m) return nn.View(m.size) end,
   ['nn.Reshape'] = function(m) return nn.Reshape(m.size) end,
   ['nn.Recursor'] = function(m) return nn.Recursor(m.modules[1]) end,
   ['nn.Sequencer'] = function(m) return nn.Sequencer(m.modules[1]) end,
   ['nn.MapTable'] = function(m) return nn.MapTable(m.modules[1]) end,
   ['nn.Repeater'] = function(m) return nn.Repeater(m.modules[1], m.rho) end,
   ['nn.Bottle'] = function(m) return nn.Bottle(m.modules[1], m.nInputDim, m.nOutputDim) end,
   ['nn.Convert'] = function(m) return nn.Convert(m.inputShape, m.outputShape) end,
   ['nn.Normalize'] = function(m) return nn.Normalize(m.p) end,
   ['nn.NarrowTable'] = function(m) return nn.NarrowTable(m.offset, m.length) end,
   ['nn.Clamp'] = function(m) return nn.Clamp(m.min_val, m.max_val) end,
   ['nn.Dropout'] = function(m) return nn.Dropout(m.p, not m.v2) end,
   ['nn.CMul'] = function(m) return nn.CMul(m.weight:size()) end,
   ['nn.SpatialBatchNormalization'] = function(m) return nn.SpatialBatchNormalization(#m.bias:totable()) end,
}

local function completed(m)
   for i, child in ipairs(m.modules or {}) do m.modules[i] = completed(child) end
   local class = torch.type(m)
   local built = BUILT_FROM[class] and BUILT_FROM[class](m)
   if not built then
      local needs_no_argument, default = pcall(nn[class:sub(4)])
      built = needs_no_argument and default or m
   end
   for key, value in pairs(m) do
      if key ~= 'output' and key ~= 'gradInput' or class == 'nn.Copy' then built[key] = value end
   end
   if class == 'nn.Copy' then built.updateOutput = nil end
   return built
end

local outputs = {}
for name, job in pairs(torch.load(arg[1])) do
   for i, x in ipairs(job.inputs) do
      local layer = completed(torch.deserialize(torch.serialize(job.layer))) -- some keep a size
      layer:evaluate()
      local y = layer:forward(x)
      if not torch.isTensor(y) then -- a table of steps
         y = nn.JoinTable(1):forward(y):view(#y, table.unpack(y[1]:size():totable()))
      end
      outputs[name .. '.' .. i] = y:float():clone()
   end
end
torch.save(arg[2], outputs)
