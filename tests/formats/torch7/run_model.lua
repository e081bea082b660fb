-- th run_model.lua JOB OUT: runs JOB's model on its input, then makes sure that it can train.
require 'nn'
require 'nngraph'
require 'rnn'

local job = torch.load(arg[1])
local model = torch.load(job.path, job.mode)
model = model.model or model
local x = job.input:typeAs(model:parameters()[1])
model:evaluate()
local y = model:forward(x):clone()
torch.save(arg[2], y:float())

model:clearState()
model:training()
model:getParameters()
model:forward(x)
model:backward(x, y)
